"""The calls to Windows that the standard library lacks. Import this only there."""

import ctypes
import os
import struct
import sys
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p
from ctypes.wintypes import DWORD, HANDLE
from typing import Any, NamedTuple

assert sys.platform == "win32"  # Type checkers on other systems stop here.

import msvcrt  # noqa: E402

GENERIC_READ, OPEN_EXISTING, FILE_SHARE_READ, FILE_SHARE_DELETE = 0x8000_0000, 3, 1, 4
ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION, ERROR_LOCK_VIOLATION = 5, 32, 33
JOB_EXTENDED_LIMITS, LIMIT_PROCESS_TIME, LIMIT_PROCESS_MEMORY = 9, 0x2, 0x100
STACK_SIZE_IS_A_RESERVATION, SEM_NOGPFAULTERRORBOX, VIRTUAL_TERMINAL_PROCESSING = 0x10000, 2, 4
INFINITE = 0xFFFF_FFFF
THIS_PROCESS = HANDLE(-1)

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
for _function in (_kernel.CreateFileW, _kernel.CreateJobObjectW, _kernel.CreateThread):
    _function.restype = HANDLE


class Processor(NamedTuple):
    core: tuple[int, int]
    speed_class: int  # The performance cores have the highest.


def _checked(result: Any) -> Any:
    if not result or result == HANDLE(-1).value:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _handle(descriptor: int) -> HANDLE:
    return HANDLE(msvcrt.get_osfhandle(descriptor))


def open_unchanging(name: str, flags: int) -> int:
    """An `opener` for reading. Until the file is closed it can be renamed, but not written."""
    access, sharing = DWORD(GENERIC_READ), FILE_SHARE_READ | FILE_SHARE_DELETE
    handle = _kernel.CreateFileW(os.fspath(name), access, sharing, None, OPEN_EXISTING, 0, None)
    return msvcrt.open_osfhandle(_checked(handle), flags)


def may_be_in_use(error: OSError) -> bool:
    return error.winerror in (ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION)


def lock(descriptor: int) -> None:
    """Like `flock`. Nobody else could read locked bytes, so it locks one that no file reaches."""
    low, high = 0, 1 << 30
    if not _kernel.LockFile(_handle(descriptor), low, high, 1, 0):
        code = ctypes.get_last_error()
        raise BlockingIOError if code == ERROR_LOCK_VIOLATION else ctypes.WinError(code)


def bytes_in_pipe(descriptor: int) -> int:
    """Raises OSError for a pipe that has ended, and for anything else than a pipe."""
    count = DWORD()
    _checked(_kernel.PeekNamedPipe(_handle(descriptor), None, 0, None, byref(count), None))
    return count.value


def is_console(descriptor: int) -> bool:
    return bool(_kernel.GetConsoleMode(_handle(descriptor), byref(DWORD())))


def obey_escape_codes(descriptor: int) -> None:
    """The older console prints them until it is told to. Any other file is left as it is."""
    if _kernel.GetConsoleMode(handle := _handle(descriptor), byref(mode := DWORD())):
        _kernel.SetConsoleMode(handle, mode.value | VIRTUAL_TERMINAL_PROCESSING)


def release_pages(address: int, size: int) -> None:
    """Unlocking pages that were never locked takes them out of the process's resident memory."""
    _kernel.VirtualUnlock(c_void_p(address), c_size_t(size))


def free_memory() -> int:
    """Windows also refuses memory that it could not back, however much is still untouched."""
    layout = struct.Struct("II7Q")  # MEMORYSTATUSEX
    status = ctypes.create_string_buffer(layout.size)
    struct.pack_into("I", status, 0, layout.size)
    _checked(_kernel.GlobalMemoryStatusEx(status))
    _, _, _, physical, _, uncommitted, *_ = layout.unpack(status)
    return int(min(physical, uncommitted))


def peak_memory() -> int:
    layout = struct.Struct("II8N")  # PROCESS_MEMORY_COUNTERS
    counters = ctypes.create_string_buffer(layout.size)
    _checked(_kernel.K32GetProcessMemoryInfo(THIS_PROCESS, counters, layout.size))
    return int(layout.unpack(counters)[2])


def processors() -> list[Processor]:
    """The logical ones that this process may run on."""
    size, mask, everyone = DWORD(), c_size_t(), c_size_t()
    _kernel.GetSystemCpuSetInformation(None, 0, byref(size), THIS_PROCESS, 0)
    listing = ctypes.create_string_buffer(size.value)
    _checked(_kernel.GetSystemCpuSetInformation(listing, size, byref(size), THIS_PROCESS, 0))
    _checked(_kernel.GetProcessAffinityMask(THIS_PROCESS, byref(mask), byref(everyone)))
    found, start = dict[tuple[int, int], Processor](), 0
    while start < size.value:  # Each entry is a SYSTEM_CPU_SET_INFORMATION.
        length, group, number, core, speed = struct.unpack_from("I8xHBB2xB", listing, start)
        found[group, number] = Processor((group, core), speed)
        start += length
    if mask.value == everyone.value:
        return list(found.values())
    # A mask covers one group of up to 64 processors, and the groups are alike.
    return [one for (group, number), one in found.items() if not group and mask.value >> number & 1]


def limit_this_process(seconds: int, memory: int) -> None:
    """It ends after so much processor time, gets no more memory, and crashes without a dialog."""
    _kernel.SetErrorMode(SEM_NOGPFAULTERRORBOX)
    which = LIMIT_PROCESS_TIME | LIMIT_PROCESS_MEMORY
    # This is a JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose times are in units of 100 ns.
    limits = struct.pack("q8xI92xN24x", seconds * 10**7, which, memory)
    job = HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
    _checked(_kernel.SetInformationJobObject(job, JOB_EXTENDED_LIMITS, limits, len(limits)))
    _checked(_kernel.AssignProcessToJobObject(job, THIS_PROCESS))


def run_on_stack(size: int, function: Callable[[], None]) -> None:
    """`threading.stack_size` can only enlarge a stack on Windows."""
    start = ctypes.WINFUNCTYPE(None, c_void_p)(lambda _: function())
    flags = STACK_SIZE_IS_A_RESERVATION
    thread = HANDLE(_checked(_kernel.CreateThread(None, c_size_t(size), start, None, flags, None)))
    _kernel.WaitForSingleObject(thread, DWORD(INFINITE))
    _kernel.CloseHandle(thread)
