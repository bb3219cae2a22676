"""`convert`."""

import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from rlx_run.cli import terminal
from rlx_run.cli.flags import QuietOptions
from rlx_run.errors import UsageError, log
from rlx_run.kinds import FLAG, path
from rlx_run.options import WeightTypeOptions, option


@dataclass(frozen=True)
class TargetOptions(QuietOptions):
    output: str | None = option(None, path(), "The GGUF to write.", "-o")
    overwrite: bool = option(False, FLAG, "Replace the output if it exists.")


def convert(source: WeightTypeOptions, target: TargetOptions) -> None:
    """Write a model as a GGUF, in its own types or the one that --quantize names."""
    from rlx_run.jobs import convert as job

    if target.output is None:
        raise UsageError("no output was given; pass --output the name of the GGUF to write")
    # Unwinding, where the default would just end the process, removes the partial file.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    job.convert(source, output := Path(target.output), target.overwrite, terminal.progress)
    log.info("wrote %s, %.1f MB", output, output.stat().st_size / 1e6)
