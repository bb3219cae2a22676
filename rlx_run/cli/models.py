"""`pull`, `list` and `remove`."""

import os
import sys
from pathlib import Path
from typing import Any

from rlx_run.cli import terminal
from rlx_run.cli.command import Invocation
from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.files import is_terminal
from rlx_run.options.commands import PullOptions, QuietOptions, RemoveOptions, ReportOptions
from rlx_run.options.loading import SourceOptions, WeightsOptions


def pull(
    source: WeightsOptions, options: PullOptions, output: QuietOptions, invocation: Invocation
) -> None:
    """Download a model, and print its path.

    rlx-run pull HuggingFaceTB/SmolLM2-135M-Instruct
    rlx-run pull HuggingFaceTB/SmolLM2-135M-Instruct --alias smol
    rlx-run pull ~/models/Bonsai-1.7B.gguf --alias bonsai
    """
    from rlx_run.checkpoint.detect import format_of, weights_in
    from rlx_run.checkpoint.locate import locate
    from rlx_run.runner.source import ModelSource, check_runnable

    name, settings = source.required_weights(), invocation.settings
    is_local = os.path.exists(name)  # noqa: PTH110 - never raises
    saved_name = str(Path(name).absolute()) if is_local else name
    if (typed := invocation.given.get("weights")) and settings.alias(typed.value):
        saved_name = typed.value  # so that the new alias has that one's flags too
    if options.alias:
        settings.check_new_alias(options.alias, saved_name)
    path = locate(name, terminal.progress, check_runnable)
    if options.images:
        ModelSource(SourceOptions(weights=name), terminal.progress).image_encoder.require()
    if options.alias:
        format_of(weights_in(path, None) if path.is_dir() else path)  # refuses what is no model
        settings.add_alias(options.alias, saved_name)
        log.info("the alias %s is saved in %s", options.alias, settings.path)
    terminal.write(f"{path}\n")


def list_models(output: ReportOptions, invocation: Invocation) -> None:
    """List the downloaded models and your aliases.

    rlx-run list
    rlx-run list --json
    """
    from rlx_run.checkpoint.hub.downloads import downloads, scan_cache, size_on_disk

    cache = scan_cache()
    entries: list[dict[str, Any]] = [
        {"name": one.name, "bytes": one.bytes, "kind": "download", "path": str(one.path)}
        for one in downloads(cache)
    ]
    for name in invocation.settings.aliases:
        weights = str(invocation.settings.alias(name)["weights"].value)
        size = size_on_disk(cache, weights)
        entries.append({"name": name, "bytes": size, "kind": "alias", "weights": weights})
    if output.json:
        terminal.write_json(entries)
    elif entries:
        terminal.write_table([(entry["name"], _described(entry)) for entry in entries])
    else:
        log.info("there are no models yet; `rlx-run pull owner/name` downloads one")


def _described(entry: dict[str, Any]) -> str:
    size = terminal.size(entry["bytes"]) if entry["bytes"] else "absent"
    return f"{size:>9}" + (f"  alias of {entry['weights']}" if "weights" in entry else "")


def remove(
    source: WeightsOptions, options: RemoveOptions, output: QuietOptions, invocation: Invocation
) -> None:
    """Delete a downloaded model.

    rlx-run remove HuggingFaceTB/SmolLM2-135M-Instruct
    rlx-run remove owner/name:Q4_0 --yes

    # Your own files and your aliases are never deleted.
    """
    from rlx_run.checkpoint.hub.downloads import Removal

    if "weights" not in invocation.given:  # a default model is not deleted by accident
        raise UsageError("no model was named; `rlx-run list` shows those that can be removed")
    is_alias = bool(invocation.settings.alias(invocation.given["weights"].value))
    removal = Removal(name := source.required_weights(), is_one_model=is_alias)
    what = f"{name} ({terminal.size(removal.bytes)})"
    if not options.yes:
        if not is_terminal(sys.stdin):
            raise UsageError(Message("pass {yes} to delete {} without being asked", what))
        terminal.write_aside(f"Delete {what}? Other programs may use it too. [y/N] ", style=None)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise RlxError("nothing was deleted")
    removal.execute()
    log.info("deleted %s", what)
