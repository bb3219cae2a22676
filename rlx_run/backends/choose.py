"""Picks the backend that `--device` asks for."""

from rlx_run.backends.base import Backend
from rlx_run.errors import RlxError, log
from rlx_run.model.ops import Op
from rlx_run.options import ModelOptions
from rlx_run.progress import Progress


def load_backend(
    program: list[Op], options: ModelOptions, context: int, progress: Progress
) -> Backend:
    for device in options.device:
        if device in ("cpu", "auto"):
            from rlx_run.backends.cpu.backend import CpuBackend

            return CpuBackend(program, options, context, progress)
        if device == "reference":
            from rlx_run.backends.reference import ReferenceBackend

            return ReferenceBackend(program, options, context)
        if device != options.device[-1]:
            log.warning("this release has no %s backend; trying the next device", device)
    raise RlxError(f"this release has no {options.device[-1]} backend; use --device cpu")
