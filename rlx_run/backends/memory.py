"""Large blocks of memory that cost nothing until they are touched."""

import mmap
from contextlib import suppress

import numpy as np

from rlx_run.checkpoint.blocks import Bytes
from rlx_run.errors import ModelError


def allocate(size: int) -> Bytes:
    """Zeros, aligned to a page, and returned to the system with the array's last reference."""
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise ModelError(f"cannot allocate {size / 1e6:,.0f} MB: {error.strerror}") from None
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a hint that some kernels lack
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
