"""The process that the `rlx-run` command is."""

import gc
import io
import os
import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    # numpy's BLAS would start threads that nothing here uses, and that spin on our cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if "XDG_RUNTIME_DIR" not in os.environ:  # or Mesa's GPU driver prints an error of its own
        os.environ.setdefault("WAYLAND_DISPLAY", os.devnull)
    if sys.platform == "win32":
        _behave_as_elsewhere()
    try:
        gc.disable()  # imports make many objects and no garbage
        from rlx_run.cli.main import run

        gc.freeze()
        gc.enable()
        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if sys.platform == "win32":

    def _behave_as_elsewhere() -> None:
        """Pipes get UTF-8 and LF, a console shows colours, and Ctrl-Break is like Ctrl-C."""
        from rlx_run import windows

        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")
                windows.obey_escape_codes(stream.fileno())
        signal.signal(signal.SIGBREAK, signal.default_int_handler)


if __name__ == "__main__":
    main()
