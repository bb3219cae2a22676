"""How much of this machine the process may use."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """Under the process's affinity and its cgroups' quotas."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = _cgroup_limits(root, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min([cores or 1, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory(root: Path = Path("/")) -> float:
    """The bytes that can be had without swapping, or infinity where the system does not tell."""
    free = math.inf
    with suppress(AttributeError, ValueError, OSError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError):
        if listed := re.search(r"MemAvailable: *(\d+)", (root / "proc/meminfo").read_text()):
            free = int(listed[1]) * 1024
    limits = _cgroup_limits(root, "memory.max", "memory/memory.limit_in_bytes")
    return min([free, *(limit for (limit,) in limits)])


def _cgroup_limits(root: Path, name: str, *version_1_names: str) -> Iterator[list[int]]:
    """The numbers in a file of this process's cgroup and of those above it, where they limit."""
    own = PurePosixPath("/")
    with suppress(OSError):
        own = PurePosixPath((root / "proc/self/cgroup").read_text().partition("0::")[2].strip())
    mount = root / "sys/fs/cgroup"
    places = [[mount / str(group).lstrip("/") / name] for group in (own, *own.parents)]
    for files in [*places, [mount / name for name in version_1_names]]:
        with suppress(OSError, ValueError):  # no such file, or a limit of "max"
            numbers = [int(word) for file in files for word in file.read_text().split()]
            if numbers and numbers[0] > 0:
                yield numbers
