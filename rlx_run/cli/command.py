"""A typer command for a function whose parameters are groups of options.

typer's decorators would need each shared flag declared again on every command, and converting a
value with typer imports pydantic, which takes longer than loading a small model. So the flags come
from the options' declarations, and the options convert their own values.
"""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from typer.core import TyperCommand, TyperOption

from rlx_run.cli import arguments, help_page, hints, terminal
from rlx_run.errors import RlxError, UsageError, flag_name
from rlx_run.files import remembering_inputs
from rlx_run.options.base import Declaration, Options
from rlx_run.options.generation import TemplateOptions
from rlx_run.options.settings import Layer, Settings, Value, cleaned
from rlx_run.options.types import FLAG, path

COMMON_FLAGS = {
    "settings": Declaration(None, path(), "Read the settings from this file.", (), "General"),
    "no_settings": Declaration(False, FLAG, "Ignore the settings file.", (), "General"),
    "help": Declaration(False, FLAG, "Show this page.", ("-h",), "General"),
}


@dataclass(frozen=True)
class Invocation:
    """For a function that needs to know where its values came from."""

    values: Layer  # of the options that were set anywhere
    given: Layer  # on the command line
    settings: Settings
    commands: Mapping[str, "Command"]


class Flag(TyperOption):
    """Its value is None unless it was given."""

    def __init__(self, name: str, declaration: Declaration) -> None:
        is_switch, flag = declaration.type is FLAG, flag_name(name)
        if (
            is_switch and name != "help" and not name.startswith("no_")
        ):  # so that a flag can undo any setting
            flag += f"/{flag_name(f'no_{name}')}"
        super().__init__(
            param_decls=[name, flag, *declaration.other_flags],
            type_descriptor=None,  # type: ignore[arg-type]
            is_flag=is_switch,
            multiple=declaration.type.cli_type is list
            or declaration.holds_input
            or declaration.takes_more,
            help=declaration.help,
            autocompletion=lambda ctx, args, incomplete: _completions(declaration),
        )

    def process_value(self, ctx: Any, value: Any) -> Any:
        return value


class Command(TyperCommand):
    """The function's docstring is a summary, and then lines of examples."""

    allow_extra_args = True

    def __init__(
        self,
        name: str,
        function: Callable[..., None],
        doc: str | None = None,
        defaults: Mapping[str, object] = {},
        is_interactive: bool = False,
    ) -> None:
        """`defaults` is what the help shows where the command has defaults of its own."""
        summary, _, self.examples = inspect.cleandoc(doc or function.__doc__ or "").partition(
            "\n\n"
        )
        super().__init__(name, help=summary, short_help=summary)
        self.word, self.function, self.defaults = name, function, defaults
        self._is_interactive = is_interactive  # so a warning is shown again at each turn

    @cached_property
    def groups(self) -> dict[str, Any]:
        return {p.name: p.annotation for p in inspect.signature(self.function).parameters.values()}

    @cached_property
    def declarations(self) -> dict[str, Declaration]:
        groups = (group for group in self.groups.values() if issubclass(group, Options))
        return {name: one for group in groups for name, one in group.declarations().items()}

    @cached_property
    def flags(self) -> list[Any]:
        return [Flag(*item) for item in (self.declarations | COMMON_FLAGS).items()]

    def get_params(self, ctx: Any) -> list[Any]:
        return self.flags

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:
            hints.refuse_foreign_flags(args, self.flags)
        for name, declaration in self.declarations.items():
            if declaration.type.alone:
                args = arguments.with_choices(args, flag_name(name), declaration.type)
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write_usage(ctx.command_path, arguments.usage(self.declarations))
        rows = help_page.flag_sections(self.declarations | COMMON_FLAGS, self.defaults)
        help_page.write(formatter, self.help or "", self.examples, rows)

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        if incomplete.startswith("-"):
            return super().shell_complete(ctx, incomplete)
        model = next((flag for flag in self.flags if flag.name == "weights"), None)
        is_given = ctx.args or ctx.params.get("weights")
        return list(model.shell_complete(ctx, incomplete)) if model and not is_given else []

    def invoke(self, ctx: Any) -> None:
        if ctx.params["help"]:
            terminal.write(ctx.get_help() + "\n")
            return
        with remembering_inputs():
            commands = ctx.parent.command.commands
            settings = _read_settings(ctx.params, commands)
            flags = self._flag_values(ctx.params)
            with self._reporting(flags, settings):
                given = flags | self._arguments(ctx.args, flags, settings)
            with self._reporting(given, settings):  # an argument may name an alias that is quiet
                if TemplateOptions.declarations().keys() <= self.declarations.keys():
                    # It writes text, and so an alias's flags were meant for it.
                    model = settings.model([given, self._environment()], self.word)
                    settings.warn_of_unused(model, self.declarations, self.word)
                self._call(Invocation(self.resolve(given, settings), given, settings, commands))

    def resolve(self, given: Layer, settings: Settings) -> Layer:
        return settings.resolve([given, self._environment()], self.word, self.declarations)

    def _environment(self) -> Layer:
        variables = {
            n: f"RLX_{n.upper()}" for n, one in self.declarations.items() if one.has_variable
        }
        return {
            name: Value(value, variable, "environment")
            for name, variable in variables.items()
            if (value := os.environ.get(variable))
        }

    def _flag_values(self, params: Mapping[str, Any]) -> Layer:
        values = Layer()
        for name, value in params.items():
            if value is None or name in COMMON_FLAGS:
                continue
            if self.declarations[name].holds_input:
                if len(set(value)) > 1:
                    raise UsageError(
                        f"{flag_name(name)} was given more than once; it takes one value"
                    )
                value = value[0]
            value, *more = value if self.declarations[name].takes_more else [value]
            values[name] = Value(value, flag_name(name), more=tuple(more))
        return values

    def _reporting(self, given: Layer, settings: Settings) -> AbstractContextManager[None]:
        quiet = self.resolve(given, settings).get("quiet", Value(False, ""))
        return terminal.reporting(FLAG.parse(quiet.value) is True, once=not self._is_interactive)

    def _arguments(self, words: list[str], flags: Layer, settings: Settings) -> Layer:
        has_model = settings.model([flags, self._environment()], self.word) is not None
        return arguments.values(words, self.declarations, flags, has_model, settings)

    def _call(self, invocation: Invocation) -> None:
        values = invocation.values
        keywords = {name: cleaned(name, values[name], self.declarations[name]) for name in values}
        hints.check_near_misses(keywords)

        def made(group: Any) -> object:
            if group is Invocation:
                return invocation
            return group(**{name: keywords.get(name) for name in group.declarations()})

        try:
            self.function(**{name: made(group) for name, group in self.groups.items()})
        except RlxError as error:
            raise type(error)(hints.with_sources(error, values)) from None


def _read_settings(params: Mapping[str, Any], commands: Mapping[str, Command]) -> Settings:
    if params["no_settings"]:
        if params["settings"]:
            raise UsageError("--settings cannot be used with --no-settings")
        return Settings()
    settings = Settings.read(params["settings"], may_be_new=bool(params.get("alias")))
    if settings.sections:
        settings.check_sections({name: one.declarations for name, one in commands.items()})
    return settings


def _completions(declaration: Declaration) -> list[str]:
    """With none, the shell completes the names of files."""
    names = list(declaration.type.choices)
    if declaration.type.metavar == "MODEL":
        from rlx_run.checkpoint.hub.downloads import downloads, scan_cache

        with suppress(RlxError):
            names = [*Settings.read().aliases, *(one.name for one in downloads(scan_cache()))]
    return names
