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
    limits = [cores or 1]
    for group in _cgroups(root, "cpu"):
        match _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        ):
            case [quota, period] if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def usable_memory(root: Path = Path("/")) -> float:
    """The bytes that can be had without swapping, or infinity where the system does not tell."""
    free = math.inf
    with suppress(AttributeError, ValueError, OSError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError):
        if listed := re.search(r"MemAvailable: *(\d+)", (root / "proc/meminfo").read_text()):
            free = int(listed[1]) * 1024
    for group in _cgroups(root, "memory"):
        for limit in _numbers(group, "memory.max") or _numbers(group, "memory.limit_in_bytes"):
            free = min(free, max(0, limit - _memory_held(group)))
    return free


def _memory_held(group: Path) -> int:
    """What the group uses, less its cache of files, which the system gives back when asked."""
    used = sum(_numbers(group, "memory.current") or _numbers(group, "memory.usage_in_bytes"))
    with suppress(OSError):
        stat = (group / "memory.stat").read_text()
        prefix = "total_" * ("total_" in stat)  # in version 1, these count the groups below too
        used -= sum(map(int, re.findall(rf"^{prefix}(?:in)?active_file (\d+)", stat, re.M)))
    return max(0, used)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups and of those above them, in versions 2 and 1."""
    own = {"": "/", controller: "/"}
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            own |= dict.fromkeys(own.keys() & names.split(","), path)
    for mount, path in own.items():
        for group in (PurePosixPath(path), *PurePosixPath(path).parents):
            yield root / "sys/fs/cgroup" / mount / str(group).lstrip("/")


def _numbers(group: Path, *names: str) -> list[int]:
    with suppress(OSError, ValueError):  # no such file, or a limit of "max"
        return [int(word) for name in names for word in (group / name).read_text().split()]
    return []
