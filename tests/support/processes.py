"""Stopping a process as a person would, on any system."""

import ctypes
import signal
import subprocess
import sys

# Windows sends a key to all the processes of a console, so a helper joins that of the target.
PRESS = """
import ctypes, signal, sys
kernel = ctypes.WinDLL("kernel32")
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
for number in (signal.SIGINT, signal.SIGBREAK):
    signal.signal(number, signal.SIG_IGN)
assert kernel.GenerateConsoleCtrlEvent(int(sys.argv[2]), 0)
"""


def press_ctrl_c(process):
    """It must have been started with `creationflags=served.OWN_CONSOLE`."""
    if sys.platform == "win32":
        _press(process, signal.CTRL_C_EVENT)
    else:
        process.send_signal(signal.SIGINT)


def ask_to_end(process):
    """As a service manager does."""
    if sys.platform == "win32":
        _press(process, signal.CTRL_BREAK_EVENT)
    else:
        process.terminate()


def freeze(process):
    """It keeps its files and locks, and does nothing more until it is killed."""
    if sys.platform == "win32":
        assert ctypes.WinDLL("ntdll").NtSuspendProcess(ctypes.c_void_p(process._handle)) == 0
    else:
        process.send_signal(signal.SIGSTOP)


def _press(process, key):
    subprocess.run([sys.executable, "-c", PRESS, str(process.pid), str(int(key))], check=True)
