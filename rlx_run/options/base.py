"""How an option is declared, and the base of every group of options."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import FrozenInstanceError, dataclass, field, fields
from difflib import get_close_matches
from functools import cache
from typing import Any, Literal, NamedTuple, Self, dataclass_transform

from rlx_run.errors import Message, Option, UsageError
from rlx_run.options import types as types
from rlx_run.options.types import OptionType


class Declaration(NamedTuple):
    default: Any
    type: OptionType
    help: str
    other_flags: tuple[str, ...]
    section: str  # of --help
    # A constraint limits the whole reply. An option of the other kind needs a chat template.
    kind: Literal["constraint", "template"] | None = None
    # The options, or kinds of them, that it cannot be used with, and overrides in the settings.
    overrides: tuple[str, ...] = ()
    has_variable: bool = False  # RLX_ and its name, in the environment
    is_flag_only: bool = False  # and never a setting, because it deletes or writes without asking
    holds_input: bool = False  # so giving it twice is an error, since the first would be lost
    takes_more: bool = False  # than one value, of which the first is the option's own
    is_per_model: bool = False  # A server applies it to its first model, and to no other.
    in_requests: bool = False  # an HTTP field of the same name, which can never name a file
    # In the settings, a relative path starts at their folder if the file is there, or always.
    may_name_file: bool = False
    names_file: bool = False


def options_in(section: str, **shared: Any) -> Callable[..., Any]:
    """Returns a function that declares an option, as a field of a dataclass."""

    def declare(default: Any, type: OptionType, help: str, *other_flags: str, **facts: Any) -> Any:
        declaration = Declaration(default, type, help, other_flags, section, **shared | facts)
        return field(default=default, metadata={"declaration": declaration})

    return declare


resources = options_in("Speed and memory")
prompting = options_in("Prompt")
reply = options_in("Reply")
sampling = options_in("Sampling", in_requests=True)
structure = options_in("Structured output and tools")
output = options_in("Output")


def did_you_mean(word: str, known: Collection[str]) -> str:
    """The end of a message about an unknown word."""
    return "".join(f"; did you mean {match}?" for match in get_close_matches(word, known, 1))


def checked(declaration: Declaration, value: Any, name: str) -> Any:
    """The value in its normal form. `name` is what an error calls the option."""
    try:
        return declaration.default if value is None else declaration.type.clean(value)
    except (ValueError, TypeError, OverflowError):
        problem = Message(
            "{} must be {}, not {}", name, declaration.type.expected, f"{value!r:.80}"
        )
        raise UsageError(problem) from None


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Options:
    """Each subclass is a frozen dataclass of declared options, which are checked when it is made.

    Their methods are written once, since generating them for each would add 20 ms to every run.
    """

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or one is generated too
        dataclass(init=False, repr=False, eq=False)(cls)

    def __init__(self, /, **values: Any) -> None:
        known = self.declarations()
        if unknown := [name for name in values if name not in known]:
            hint = did_you_mean(unknown[0], known) or f"; the options are {', '.join(known)}"
            raise UsageError(f"unknown option {unknown[0]!r}{hint}")
        for name, declaration in known.items():
            vars(self)[name] = checked(declaration, values.get(name), Option(name))
        self._check()

    def _check(self) -> None:
        """Refuses options that are at odds with each other."""

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(**{vars(self)})"

    @classmethod
    @cache
    def declarations(cls) -> dict[str, Declaration]:
        return {one.name: one.metadata["declaration"] for one in fields(cls)}  # type: ignore[arg-type]

    @classmethod
    def of_kind(cls, kind: str) -> tuple[str, ...]:
        return tuple(name for name, one in cls.declarations().items() if one.kind == kind)

    @classmethod
    def from_keywords(cls, values: Mapping[str, Any]) -> Self:
        """For values whose types only the constructor can check."""
        return cls(**values)

    def picked(self, names: Collection[str]) -> dict[str, Any]:
        """Those of its options that are named, as keywords."""
        return {name: value for name, value in vars(self).items() if name in names}

    def changed(self, *names: str) -> list[Option]:
        """The options, among those named, that are not at their defaults."""
        return [Option(name) for name in names if getattr(self, name) != getattr(type(self), name)]

    def refuse_beside(self, name: str, *others: str) -> None:
        if self.changed(name) and (clash := self.changed(*others)):
            raise UsageError(Message("{} cannot be used with {}", Option(name), clash[0]))
