"""The `rlx-run` command: its subcommands, and how each kind of failure ends it."""

import os
from functools import partial
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from rlx_run import __version__
from rlx_run.cli import (
    batch,
    bench,
    cache,
    chat,
    config,
    convert,
    embed,
    evaluate,
    generate,
    help_page,
    hints,
    inspect,
    models,
    perplexity,
    serve,
    terminal,
    tokenize,
)
from rlx_run.cli.command import Command
from rlx_run.errors import RlxError, UsageError, spelled
from rlx_run.families import FAMILIES

EXAMPLES = """\
rlx-run pull HuggingFaceTB/SmolLM2-135M-Instruct --alias smol
rlx-run run smol "What is the capital of France?"
git diff | rlx-run run smol "Summarise this change."
rlx-run batch smol -i in.csv -o out.csv --template "Spam? {text}" --choice yes --choice no
rlx-run COMMAND --help"""
COMPLETION_FLAGS = [
    ("--install-completion", "Set up tab completion for your shell."),
    ("--show-completion", "Print the script that does so."),
]


def _family_command(name: str) -> Command:
    family = FAMILIES[name]
    listed = f" ({', '.join(family.architectures)})" if family.architectures else ""
    doc = f"Generate text with {family.summary}{listed}.\n\n{generate.EXAMPLES.format(name=name)}"
    return Command(name, partial(generate.generate, family), doc)


SECTIONS = {
    "Use a model": [
        _family_command("run"),
        Command("chat", chat.chat, defaults=chat.DEFAULTS, is_interactive=True),
        Command("batch", batch.batch, defaults={"seed": 0}),
        Command("eval", evaluate.evaluate, defaults={"seed": 0}),
        Command("serve", serve.serve, defaults=chat.DEFAULTS),
        Command("embed", embed.embed),
        Command("rerank", embed.rerank),
        *(_family_command(name) for name in FAMILIES if name != "run"),
    ],
    "Manage models and settings": [
        Command("pull", models.pull),
        Command("list", models.list_models),
        Command("remove", models.remove),
        Command("inspect", inspect.inspect),
        Command("convert", convert.convert),
        Command("config", config.config),
        Command("cache", cache.cache),
    ],
    "Measure": [
        Command("tokenize", tokenize.tokenize),
        Command("perplexity", perplexity.perplexity),
        Command("bench", bench.bench),
    ],
}
COMMANDS = {command.word: command for listed in SECTIONS.values() for command in listed}


class Group(TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = dict(COMMANDS)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (meant := hints.COMMANDS.get(args[0])) and not ctx.resilient_parsing:
            raise UsageError(f"there is no command {args[0]}; use `rlx-run {meant}`")
        return super().resolve_command(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write_usage(ctx.command_path, "COMMAND [ARGUMENTS] [OPTIONS]")
        sections = {
            title: [(command.word, str(command.help)) for command in commands]
            for title, commands in SECTIONS.items()
        }
        records = (flag.get_help_record(ctx) for flag in self.get_params(ctx))
        sections["General"] = list(dict([*filter(None, records), *COMPLETION_FLAGS]).items())
        help_page.write(formatter, str(self.help), EXAMPLES, sections)


def _top_level(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", help="Print the release, arithmetic version and CPU tier.")
    ] = False,
    wants_help: Annotated[bool, typer.Option("-h", "--help", help="Show this page.")] = False,
) -> None:
    """Run Llama-family language models: fast on a CPU, with the same bits everywhere."""
    if wants_help:
        terminal.write(context.get_help() + "\n")
        raise typer.Exit
    if version:
        from rlx_run.native import ARITHMETIC_VERSION, chosen_tier, core

        tier = core.exact_tier(chosen_tier())
        terminal.write(f"rlx-run {__version__}, arithmetic {ARITHMETIC_VERSION}, {tier}\n")
        raise typer.Exit
    if context.invoked_subcommand is None:
        terminal.write_aside(context.get_help() + "\n", style=None)
        raise typer.Exit(UsageError.exit_status)


def make_app(arguments: list[str]) -> typer.Typer:
    # typer's completion imports pydantic, so it is switched on only where it is used.
    sets_up = bool(arguments) and arguments[0] in dict(COMPLETION_FLAGS)
    if sets_up and arguments[1:]:
        raise UsageError(
            f"{arguments[0]} takes nothing after it; it detects the shell that runs it"
        )
    app = typer.Typer(
        cls=Group,
        add_completion=sets_up or "_RLX_RUN_COMPLETE" in os.environ,
        add_help_option=False,  # ours goes through `terminal`, which reports a failure to write
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={
            "terminal_width": min(typer.get_terminal_size((120, 0)).columns, 120) - 1
        },
    )
    app.callback(invoke_without_command=True)(_top_level)
    return app


def run(arguments: list[str]) -> int:
    """The exit status."""
    try:
        return make_app(arguments)(arguments, prog_name="rlx-run", standalone_mode=False) or 0
    except RlxError as error:
        message, status = spelled(error), error.exit_status
    except typer.TyperException as error:
        message, status = error.format_message(), error.exit_code
        if arguments[0].startswith("-") and COMMANDS.keys() & arguments:
            message += "; flags go after the command"
    except MemoryError:
        message, status = "out of memory; try a smaller model, prompt or --prefill-chunk", 1
    terminal.write_error(message)
    return status
