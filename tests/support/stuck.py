"""Makes a test's own agent's child look as one that is stuck in the kernel does."""

import ctypes
import os
import signal
from contextlib import contextmanager, suppress

from tests.support.needs import lacking

_PTRACE_SEIZE = 0x4206
_WALL = 0x40000000


@contextmanager
def unkillable():
    """Gives a function that takes a process. No kill then ends it, as its parent sees it.

    The end of a traced process is reported to its tracer first, and this one does not listen until
    the block is over. Unlike a process in the D state, it does close its files.
    """
    libc, held = ctypes.CDLL(None, use_errno=True), []

    def hold(process):
        if libc.ptrace(_PTRACE_SEIZE, process.pid, None, None):
            lacking(f"ptrace is refused: {os.strerror(ctypes.get_errno())}")
        held.append(process.pid)

    try:
        yield hold
    finally:
        for pid in held:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, _WALL)
