"""Makes typer commands of functions whose parameters are groups of options."""

import inspect
from collections.abc import Callable
from dataclasses import Field, dataclass, fields
from typing import Any

import typer

from rlx_run.options import FLAG, ModelOptions, Options, flag_name, option

FROM_ENVIRONMENT = {declared.name for declared in fields(ModelOptions)}


@dataclass(frozen=True)
class QuietOptions(Options):
    quiet: bool = option(False, FLAG, "Write nothing to stderr but errors.", "-q")


@dataclass(frozen=True)
class ReportOptions(QuietOptions):
    json: bool = option(False, FLAG, "Print one JSON object.")


def as_command(function: Callable[..., None]) -> Callable[..., None]:
    groups = {p.name: p.annotation for p in inspect.signature(function).parameters.values()}

    def command(**values: Any) -> None:
        from rlx_run.cli.terminal import reporting

        given = {
            name: group(**{declared.name: values[declared.name] for declared in fields(group)})
            for name, group in groups.items()
        }
        with reporting(quiet=bool(values.get("quiet"))):
            function(**given)

    parameters = [_parameter(declared) for group in groups.values() for declared in fields(group)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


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
