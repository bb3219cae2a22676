"""Every refusal. A message names the cause and, where there is one, the remedy."""

import logging
from collections.abc import Callable
from string import Formatter
from typing import Self

# Warnings and notices. They are dropped unless the application sets up logging, as the CLI does.
log = logging.getLogger("rlx_run")
log.addHandler(logging.NullHandler())
MAX_MESSAGE_LENGTH = 2000
Spelling = Callable[[str], str]  # what a front end calls the option that has this name


class Option(str):
    """The name of an option, as a figure of a `Message`."""


class Message:
    """An error or a notice that speaks of options, which each front end spells in its own way.

    In the template, `{max_seq}` is an option and `{no_think}` a switch that is off. Each `{}` takes
    the next figure, which may be an `Option`, another message or an error.
    """

    def __init__(self, template: str, *figures: object) -> None:
        self.template, self.figures = template, figures

    def __str__(self) -> str:
        return spelled(self, keyword_name)

    def __repr__(self) -> str:
        return repr(str(self))


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def keyword_name(name: str) -> str:
    return f"`{name.removeprefix('no_')}=False`" if name.startswith("no_") else f"`{name}`"


def spelled(what: object, spelling: Spelling = flag_name) -> str:
    """The text of a message, an error or a record of the log."""
    match what:
        case Option():
            return spelling(what)
        case RlxError(args=[message]) | logging.LogRecord(msg=Message() as message):
            return spelled(message, spelling)
        case logging.LogRecord():
            return shortened(what.getMessage())
        case Message():
            names = (name for _, name, _, _ in Formatter().parse(what.template) if name)
            figures = [
                spelled(one, spelling) if isinstance(one, Option | Message | RlxError) else one
                for one in what.figures
            ]
            return shortened(what.template.format(*figures, **{n: spelling(n) for n in names}))
    return shortened(str(what))


def options_named(what: object) -> list[str]:
    """The options that a message or an error speaks of, in order."""
    match what:
        case Option():
            return [str(what)]
        case RlxError(args=[message]):
            return options_named(message)
        case Message():
            figures, fields = iter(what.figures), Formatter().parse(what.template)
            parts = (
                Option(name) if name else next(figures)
                for _, name, _, _ in fields
                if name is not None
            )
            return [name for part in parts for name in options_named(part)]
    return []


def shortened(message: str) -> str:
    """A message may quote a file or a request of any size. Its cause and remedy are at its ends."""
    half = MAX_MESSAGE_LENGTH // 2
    return message if len(message) <= 2 * half else f"{message[: half - 5]} ... {message[-half:]}"


class RlxError(Exception):
    """A request, a file or a model was refused, or could not be run."""

    exit_status = 1

    def __str__(self) -> str:
        return shortened(super().__str__())

    def within(self, place: object) -> Self:
        """The same error, with the place where it arose in front."""
        return type(self)(Message("{}: {}", place, self))


class UsageError(RlxError):
    """An option is missing, unknown, out of range, or at odds with another."""

    exit_status = 2


class HubUnreachableError(RlxError):
    """The model hub did not answer. The same call may work later."""

    exit_status = 3


class ModelNotFoundError(RlxError):
    """A server was asked for a model that it does not have."""


class PromptTooLongError(RlxError):
    """A prompt does not fit the context, or the memory for it."""

    def __init__(self, message: object, tokens: int = 0, limit: int = 0) -> None:
        """The prompt's length and the most that would fit, where they are known."""
        super().__init__(message)
        self.tokens, self.limit = tokens, limit


class ModelError(RlxError):
    """The model itself failed, whatever was asked of it."""


class ModelLostError(ModelError):
    """Its device or its file is gone, so that requests fail until it is loaded again."""


class CutShortError(RlxError):
    """A reply ran out of memory, or out of tokens before it was of any use."""

    exit_status = 4


class BelowPassMarkError(RlxError):
    """An evaluation's accuracy is lower than was required."""

    exit_status = 5


class SchemaNotMetError(RlxError):
    """A finished reply breaks a part of its schema that could only be checked afterwards."""
