"""The `rlx-run` command: its subcommands, and how each kind of failure ends it."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from rlx_run import __version__
from rlx_run.cli import (
    batch,
    bench,
    cache,
    chat,
    convert,
    generate,
    inspect,
    perplexity,
    pull,
    serve,
    terminal,
    tokenize,
)
from rlx_run.cli.flags import Command, Group, as_command
from rlx_run.errors import RlxError, UsageError
from rlx_run.families import FAMILIES

TOOLS = (
    chat.chat,
    serve.serve,
    batch.batch,
    pull.pull,
    inspect.inspect,
    tokenize.tokenize,
    convert.convert,
    perplexity.perplexity,
    bench.bench,
    cache.cache,
)


def _top_level(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", help="Print the release, arithmetic version and CPU tier.")
    ] = False,
) -> None:
    """Run Llama-family language models: fast on a CPU, with the same bits everywhere."""
    if version:
        from rlx_run.native import ARITHMETIC_VERSION, chosen_tier, core

        tier = core.exact_tier(chosen_tier())
        terminal.write(f"rlx-run {__version__}, arithmetic {ARITHMETIC_VERSION}, {tier}\n")
        raise typer.Exit
    if context.invoked_subcommand is None:
        terminal.write_aside(context.get_help() + "\n", style=None)
        raise typer.Exit(UsageError.exit_status)


def make_app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(
        cls=Group,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(invoke_without_command=True)(_top_level)

    def add(name: str, summary: str | None, function: Callable[..., None]) -> None:
        # Declaring every command's flags is slow, and one that is not named is only listed.
        command = as_command(function) if name in arguments else lambda: None
        app.command(name, cls=Command, help=summary)(command)

    for name, family in FAMILIES.items():
        listed = f" ({', '.join(family.architectures)})" if family.architectures else ""
        add(
            name,
            f"Generate text with {family.summary}{listed}.",
            partial(generate.generate, family),
        )
    for tool in TOOLS:
        add(tool.__name__, tool.__doc__, tool)
    return app


def run(arguments: list[str]) -> int:
    """The exit status."""
    try:
        return make_app(arguments)(arguments, prog_name="rlx-run", standalone_mode=False) or 0
    except RlxError as error:
        message, status = str(error), error.exit_status
    except typer.TyperException as error:
        message, status = error.format_message(), error.exit_code
        if "unexpected extra argument" in message:
            message += (
                "; each value follows its flag, as in --weights FILE, in quotes if it has spaces"
            )
    except MemoryError:
        message, status = "out of memory; try a smaller model, prompt or --prefill-chunk", 1
    terminal.write_error(message)
    return status
