"""Keeping the program's signal handlers while a driver starts or compiles.

Drivers that are built on LLVM replace fifteen handlers, SIGTERM's and SIGUSR1's among them. A
cluster's notice to save would then never reach the program.
"""

import ctypes
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ROOM = 256  # bytes: more than any system's `struct sigaction`


@contextmanager
def handlers_kept() -> Iterator[None]:
    """After the block, every signal is handled as it was before.

    It calls C's sigaction, since `signal.signal` works only in the main thread, and knows nothing
    of handlers that were set from C, such as faulthandler's.
    """
    if sys.platform == "win32":
        yield
        return
    sigaction, before = ctypes.CDLL(None).sigaction, {}
    for number in signal.Signals:
        action = ctypes.create_string_buffer(_ROOM)
        if sigaction(number, None, action) == 0:
            before[number] = action, signal.getsignal(number)
    if signal.getsignal(signal.SIGFPE) is signal.SIG_DFL:
        del before[signal.SIGFPE]  # With its own handler, PoCL survives a kernel's division by 0.
    try:
        yield
    finally:
        for number, (action, handler) in before.items():
            if signal.getsignal(number) is handler:  # Else another thread has just set a new one.
                sigaction(number, action, None)
