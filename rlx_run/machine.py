"""How much of this machine the process may use."""

import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

if sys.platform == "win32":
    from rlx_run import windows

SLOWEST_SHARE = 0.6  # of the fastest core's capacity. Below it, a core is an efficiency core


def usable_cores(root: Path = Path("/")) -> int:
    """The physical performance cores, under the process's affinity and its cgroups' quotas.

    Threads wait for each other several times in a layer, so a slow one holds up all the rest.
    """
    allowed, fast = _processors_and_fast_cores(root)
    limits = [allowed, max(fast or allowed, 2)]  # One core is faster with both its threads.
    for group in _cgroups(root, "cpu"):
        match _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        ):
            case [quota, period] if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _processors_and_fast_cores(root: Path) -> tuple[int, int]:
    """Of those that the process may run on. The second is 0 where the system does not tell."""
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        return len(allowed), _fast_cores(root, allowed)
    if sys.platform == "win32":
        with suppress(OSError, ValueError):
            found = windows.processors()
            best = max(one.speed_class for one in found)
            return len(found), len({one.core for one in found if one.speed_class == best})
    return os.cpu_count() or 1, _mac_performance_cores() if sys.platform == "darwin" else 0


def _fast_cores(root: Path, allowed: Iterable[int]) -> int:
    """As Linux describes them, or 0."""
    with suppress(OSError, ValueError):
        folders = [root / f"sys/devices/system/cpu/cpu{number}" for number in allowed]
        if (intel := root / "sys/devices/cpu_core/cpus").exists():
            ranges = ([*map(int, part.split("-"))] for part in intel.read_text().split(","))
            names = {f"cpu{n}" for ends in ranges for n in range(ends[0], ends[-1] + 1)}
            folders = [folder for folder in folders if folder.name in names] or folders
        speeds = {folder: sum(_numbers(folder, "cpu_capacity")) for folder in folders}
        least = SLOWEST_SHARE * max(speeds.values())
        fast = (folder for folder, speed in speeds.items() if speed >= least)
        return len({(folder / "topology/thread_siblings_list").read_text() for folder in fast})
    return 0


def _mac_performance_cores() -> int:
    import ctypes

    count, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    name, none = b"hw.perflevel0.physicalcpu", ctypes.c_size_t(0)
    ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, none)
    return count.value


def usable_memory(root: Path = Path("/")) -> float:
    """The bytes that can be had without swapping, or infinity where the system does not tell."""
    free = math.inf
    with suppress(AttributeError, ValueError, OSError):
        if sys.platform == "win32":
            free = windows.free_memory()
        else:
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
