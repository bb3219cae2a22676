"""Every refusal. A message names the cause and, where there is one, the remedy."""

import logging

# Warnings and notices. They are dropped unless the application sets up logging, as the CLI does.
log = logging.getLogger("rlx_run")
log.addHandler(logging.NullHandler())
MAX_MESSAGE_LENGTH = 2000


def shortened(message: str) -> str:
    """A message may quote a file or a request of any size. Its cause and remedy are at its ends."""
    half = MAX_MESSAGE_LENGTH // 2
    return message if len(message) <= 2 * half else f"{message[: half - 5]} ... {message[-half:]}"


class RlxError(Exception):
    """A request, a file or a model was refused, or could not be run."""

    exit_status = 1

    def __str__(self) -> str:
        return shortened(super().__str__())


class UsageError(RlxError):
    """An option is missing, unknown, out of range, or at odds with another."""

    exit_status = 2


class HubUnreachableError(RlxError):
    """The model hub did not answer. The same call may work later."""

    exit_status = 3


class PromptTooLongError(RlxError):
    """A prompt does not fit the context, or the memory for it."""


class ModelError(RlxError):
    """The model itself failed, whatever was asked of it."""


class ModelLostError(ModelError):
    """Its device or its file is gone, so that requests fail until it is loaded again."""


class CutShortError(RlxError):
    """A reply ran out of memory, or out of tokens before it was of any use."""

    exit_status = 4


class SchemaNotMetError(RlxError):
    """A finished reply breaks a part of its schema that could only be checked afterwards."""
