"""`cache`."""

import datetime
import os
from pathlib import Path
from typing import Any

from rlx_run.cli import terminal
from rlx_run.errors import Message, UsageError, log
from rlx_run.options.commands import CacheOptions, ReportOptions


def cache(options: CacheOptions, output: ReportOptions) -> None:
    """List the prompt cache on disk, or clear it.

    rlx-run cache --cache-dir ~/prompts
    rlx-run cache --cache-dir ~/prompts --clear
    """
    from rlx_run.engine.cache.folder import own_folder, remove, stored_files

    if options.cache_dir is None:
        raise UsageError(Message("no cache was named; pass {cache_dir}, or set RLX_CACHE_DIR"))
    root = own_folder(options.cache_dir)
    if not os.path.isdir(root):  # noqa: PTH112 - never raises
        log.warning("there is no cache in %s", options.cache_dir)
    elif options.clear:
        files = list(stored_files(root))
        log.info("removing %.1f MB", sum(file.size for file in files) / 1e6)
        for file in files:
            remove(file)
    models: dict[str, dict[str, Any]] = {}
    for file in sorted(stored_files(root)):
        name = Path(file.path).parent.name
        entry = models.setdefault(name, {"model": name.rpartition("-")[0], "pages": 0, "bytes": 0})
        used = datetime.datetime.fromtimestamp(file.used_at_ns // 10**9).isoformat()
        entry |= {
            "pages": entry["pages"] + 1,
            "bytes": entry["bytes"] + file.size,
            "last_used": used,
        }
    total = sum(entry["bytes"] for entry in models.values())
    if output.json:
        terminal.write_json({"path": str(root), "bytes": total, "models": list(models.values())})
        return
    rows: list[tuple[str, object]] = [
        (e["model"], f"{e['bytes'] / 1e6:,.1f} MB, {e['pages']} pages, last used {e['last_used']}")
        for e in models.values()
    ]
    terminal.write_table([*rows, ("total", f"{total / 1e6:,.1f} MB in {root}")])
