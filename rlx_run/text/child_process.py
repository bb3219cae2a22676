"""Tries a function in a child process, where a crash or a hang harms no other request.

The libraries for grammars and templates are native code that recurses as deep as its input.
"""

import importlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rlx_run.errors import RlxError

SECONDS = 3  # of processor time
BYTES = 1 << 30
STACK_BYTES = 6 << 20  # less than the 8 MiB that the real run has
WINDOWS_STACK_BYTES = 3 << 19  # There the real run has only 2 MB.


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    """Its result, or None if it did not survive. Both it and the arguments pass as JSON."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, function.__module__, function.__name__],
            input=json.dumps(arguments).encode(),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            capture_output=True,
            timeout=20 * SECONDS,
        )
        return json.loads(child.stdout)
    except (ValueError, subprocess.TimeoutExpired):
        return None
    except OSError as error:
        raise RlxError(f"cannot start {sys.executable!r} to try this input: {error}") from None


def _run(module: str, name: str) -> None:
    function = getattr(importlib.import_module(module), name)
    print(json.dumps(function(*json.load(sys.stdin))))


def _run_within_limits(trial: Callable[[], None]) -> None:
    if sys.platform == "win32":
        from rlx_run import windows

        with suppress(OSError):  # The parent's timeout is then the only limit.
            windows.limit_this_process(SECONDS, BYTES)
        windows.run_on_stack(WINDOWS_STACK_BYTES, trial)
    else:
        import resource

        with suppress(ValueError, OSError):  # macOS does not have them all.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
            resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
        threading.stack_size(STACK_BYTES)
        threading.Thread(target=trial).start()


if __name__ == "__main__":
    _run_within_limits(lambda: _run(*sys.argv[1:]))
