"""The process that the `rlx-run` command is."""

import gc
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
    try:
        gc.disable()  # imports make many objects and no garbage
        from rlx_run.cli.main import run

        gc.freeze()
        gc.enable()
        sys.exit(run(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
