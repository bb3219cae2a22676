"""Makes typer commands of functions whose parameters are groups of options."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import Field, dataclass, fields
from functools import partial
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from rlx_run.kinds import FLAG
from rlx_run.options import ModelOptions, Options, flag_name, option

FROM_ENVIRONMENT = {declared.name for declared in fields(ModelOptions)} | {"api_key"}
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
        return parameter.callback(context, parameter, value) if parameter.callback else value

    for parameter in parameters:
        parameter.process_value = partial(process, parameter)
    return parameters


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    """A parameter `typed` gets the names of the flags that were given."""
    groups = {p.name: p.annotation for p in inspect.signature(function).parameters.values()}
    wants_names = groups.pop("typed", None)

    def command(**values: Any) -> None:
        from rlx_run.cli.terminal import reporting

        given = {
            name: group(**{flag.name: _typed(flag, values[flag.name]) for flag in fields(group)})
            for name, group in groups.items()
        }
        if wants_names:
            given["typed"] = {name for name, value in values.items() if value not in (None, [])}
        with reporting(quiet=bool(values.get("quiet")), once=not wants_names):
            function(**given)

    parameters = [_parameter(declared) for group in groups.values() for declared in fields(group)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _typed(declared: Field[Any], value: Any) -> Any:
    """Text that is not of the option's type is left for the option to refuse."""
    wanted = declared.metadata["kind"].typed_as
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
    return inspect.Parameter(
        declared.name, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=kind.typed_as | None
    )
