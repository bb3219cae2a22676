"""`config`."""

from typing import Any

from rlx_run.cli import terminal
from rlx_run.cli.command import Command, Invocation
from rlx_run.errors import UsageError
from rlx_run.files import to_json
from rlx_run.options.base import checked, did_you_mean
from rlx_run.options.commands import ConfigOptions, ReportOptions
from rlx_run.options.loading import WeightsOptions
from rlx_run.options.settings import Layer, Value

DEFAULT = "the default"


def config(
    model: WeightsOptions, options: ConfigOptions, output: ReportOptions, invocation: Invocation
) -> None:
    """Show each setting in effect, and where it came from.

    rlx-run config
    rlx-run config smol --command chat

    # The file is TOML. Its keys are flags, and a table is for one command or one alias:
    #   threads = 4
    #   [models.smol]
    #   weights = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """
    settings, commands = invocation.settings, invocation.commands
    if (command := commands.get(options.command)) is None:
        hint = did_you_mean(options.command, commands)
        raise UsageError(f"there is no command {options.command}{hint}")
    given = {name: value for name, value in invocation.given.items() if name == "weights"}
    values = _in_effect(command, command.resolve(given, settings))
    # What the file says to other commands and aliases is shown too, under its full name.
    tables = {f"models.{name}.": layer for name, layer in settings.aliases.items()}
    tables |= {f"{name}.": layer for name, layer in settings.sections.items()} | {"": settings.top}
    for prefix, layer in tables.items():
        for name, value in layer.items():
            is_in_effect = name in values and values[name].source == value.source
            if not is_in_effect:
                values.setdefault(prefix + name, value)
    shown = {
        name: {"value": _shown(name, given.value), "source": given.source}
        for name, given in sorted(values.items(), key=lambda item: item[1].source == DEFAULT)
    }
    path = settings.path and str(settings.path)
    if output.json:
        terminal.write_json({"settings": path, "command": options.command, "values": shown})
        return
    is_absent = settings.path is not None and not settings.path.exists()
    rows = [("settings file", f"{path or 'ignored'}{' (not there yet)' * is_absent}")]
    rows += [
        (name, f"{to_json(one['value'])}  from {one['source']}") for name, one in shown.items()
    ]
    terminal.write_table(rows)


def _in_effect(command: Command, values: Layer) -> Layer:
    in_effect = Layer()
    for name, declaration in command.declarations.items():
        if given := values.get(name):
            value = checked(
                declaration, declaration.type.parse(given.value), f"{name} in {given.source}"
            )
            in_effect[name] = given._replace(value=value)
        else:
            in_effect[name] = Value(command.defaults.get(name, declaration.default), DEFAULT)
    return in_effect


def _shown(name: str, value: Any) -> Any:
    import json

    is_secret = name.rpartition(".")[2] == "api_key" and bool(value)
    return "(hidden)" if is_secret else json.loads(json.dumps(value, default=str))  # TOML has dates
