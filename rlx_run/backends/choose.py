"""Picks the backend that `--device` asks for."""

import itertools
from importlib.util import find_spec

from rlx_run.backends.base import Backend
from rlx_run.backends.resources import UNSHARED, Resources
from rlx_run.errors import Message, RlxError, log
from rlx_run.model.ops import DraftBlock, Op
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress


def load_backend(
    program: list[Op],
    options: ModelOptions,
    context: int,
    progress: Progress,
    shared: Resources = UNSHARED,
) -> Backend:
    def load(device: str) -> Backend:
        if device == "cpu":
            from rlx_run.backends.cpu.backend import CpuBackend

            return CpuBackend(program, options, context, progress, shared)
        if device == "reference":
            from rlx_run.backends.reference import ReferenceBackend

            return ReferenceBackend(program, options, context)
        if not find_spec("wgpu"):
            raise RlxError('a GPU needs wgpu; install it with `pip install ".[gpu]"`')
        from rlx_run.backends.gpu.backend import GpuBackend
        from rlx_run.backends.gpu.device import Device
        from rlx_run.backends.gpu.refusals import refuse_unknown
        from rlx_run.backends.gpu.speed_check import refuse_if_slower

        refuse_unknown(own := [op for op in program if not isinstance(op, DraftBlock)])
        if (gpu := Device()).is_software:
            if device == "auto":
                raise RlxError(f"{gpu.name} is a GPU in software")
            log.warning(
                Message("{} is a GPU in software, and far slower than {device} cpu", gpu.name)
            )
        backend = GpuBackend(gpu, own, options, context, progress)
        if device == "auto":
            refuse_if_slower(backend, own, options.threads)
        if own != program:
            log.info("on a GPU, the model runs without its draft block")
        if options.threads and not options.draft_weights:
            log.warning(Message("{threads} has no effect on a GPU"))
        return backend

    devices = []
    for device in options.device:
        devices += ["auto", "cpu"] if device == "auto" else [device]
    for device, following in itertools.pairwise(devices):
        try:
            return load(device)
        except RlxError as error:
            report = log.info if device == "auto" else log.warning
            report(Message("using the {}, since {}", following, error))
    return load(devices[-1])
