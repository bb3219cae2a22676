"""Makes typer commands of functions whose parameters are groups of options."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import Field, dataclass, fields
from functools import partial
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from rlx_run.cli.terminal import reporting, write
from rlx_run.errors import log
from rlx_run.files import remembering_inputs
from rlx_run.kinds import FLAG
from rlx_run.options import ModelOptions, Options, flag_name, option

FROM_ENVIRONMENT = {declared.name for declared in fields(ModelOptions)} | {"api_key"}
# Given twice, a flag keeps its last value. With these, that loses input, and so earns a warning.
HOLD_INPUT = ("messages", "tools", "prompt_ids", "input")
SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True)
SWITCH_WORDS |= dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True)
class QuietOptions(Options):
    quiet: bool = option(False, FLAG, "Write nothing to stderr but errors.", "-q")


@dataclass(frozen=True)
class ReportOptions(QuietOptions):
    json: bool = option(False, FLAG, "Print one JSON object.")


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _unconverted(super().get_params(ctx))


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _unconverted(super().get_params(ctx))


def _unconverted(parameters: list[Any]) -> list[Any]:
    """Makes them hand over values as typed. To convert one, typer would import pydantic, which
    takes longer than loading a small model."""

    def process(parameter: Any, context: Any, value: Any) -> Any:
        if parameter.name == "help" and value:  # so that it fails as any other output does
            write(context.get_help() + "\n")
            raise typer.Exit
        return parameter.callback(context, parameter, value) if parameter.callback else value

    for parameter in parameters:
        parameter.process_value = partial(process, parameter)
    return parameters


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """A parameter `typed` gets the names of the flags that were given."""
    groups = {p.name: p.annotation for p in inspect.signature(function).parameters.values()}
    wants_names = groups.pop("typed", None)

    def command(**values: Any) -> None:
        with reporting(bool(values.get("quiet")), once=not wants_names), remembering_inputs():
            given = {
                name: group(
                    **{flag.name: _typed(flag, values[flag.name]) for flag in fields(group)}
                )
                for name, group in groups.items()
            }
            if wants_names:
                given["typed"] = {name for name, value in values.items() if value not in (None, [])}
            function(**given)

    parameters = [_parameter(declared) for group in groups.values() for declared in fields(group)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _typed(declared: Field[Any], value: Any) -> Any:
    """Text that is not of the option's type is left for the option to refuse."""
    wanted = declared.metadata["kind"].typed_as
    if value and declared.name in HOLD_INPUT:
        if len(value) > 1:
            log.warning(
                "%s was given more than once; only the last is used", flag_name(declared.name)
            )
        return value[-1]
    if isinstance(value, str) and wanted in (bool, int, float):
        with suppress(KeyError, ValueError):
            return SWITCH_WORDS[value.strip().lower()] if wanted is bool else wanted(value)
    return None if value in ([], ()) else value  # a repeatable flag that was not given


def _parameter(declared: Field[Any]) -> inspect.Parameter:
    """typer passes None for a flag that is not given, and the group supplies its default."""
    kind, short, default = declared.metadata["kind"], declared.metadata["short"], declared.default
    flag = flag_name(declared.name)
    if kind is FLAG and default is not False:
        flag += f"/{flag_name(f'no_{declared.name}')}"
    shown = ",".join(default) if isinstance(default, tuple) else default
    if kind is FLAG:
        shown = declared.name if default else None
    info = typer.Option(
        None,
        *filter(None, (flag, short)),
        help=declared.metadata["help"] + ("" if shown in (None, "") else f"  [default: {shown}]"),
        metavar=kind.metavar,
        show_default=False,
        envvar=f"RLX_{declared.name.upper()}" if declared.name in FROM_ENVIRONMENT else None,
    )
    typed_as = list[str] if declared.name in HOLD_INPUT else kind.typed_as
    return inspect.Parameter(
        declared.name, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=typed_as | None
    )
