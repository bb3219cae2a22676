"""`convert`."""

import signal
import sys
from pathlib import Path

from rlx_run.cli import terminal
from rlx_run.errors import Message, UsageError, log
from rlx_run.options.commands import ConvertOptions, QuietOptions
from rlx_run.options.loading import WeightTypeOptions


def convert(source: WeightTypeOptions, target: ConvertOptions, reporting: QuietOptions) -> None:
    """Write a model as a GGUF file, quantized if you ask.

    rlx-run convert HuggingFaceTB/SmolLM2-135M-Instruct --quantize Q8_0 -o smol.gguf
    """
    from rlx_run.jobs import convert as job

    if target.output is None:
        raise UsageError(
            Message("no output was given; pass {output} the name of the GGUF to write")
        )
    # Unwinding, where the default would just end the process, removes the partial file.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    job.convert(source, output := Path(target.output), target.overwrite, terminal.progress)
    log.info("wrote %s, %.1f MB", output, output.stat().st_size / 1e6)
