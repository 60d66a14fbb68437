"""Threads and processes for what may hang or crash. Neither kind holds up the agent's exit."""

import asyncio
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

T = TypeVar("T")


def in_thread(job: Callable[[], T]) -> asyncio.Future[T]:
    """Not asyncio's own threads, which are waited for at the end, even when stuck on a mount."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def work() -> None:
        try:
            settle = partial(future.set_result, job())
        except Exception as error:  # noqa: BLE001 - a worker's boundary
            settle = partial(future.set_exception, error)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: future.cancelled() or settle())

    threading.Thread(target=work, name="accelscope-worker", daemon=True).start()
    return future


def start_module(name: str, *arguments: str, **variables: str) -> subprocess.Popen[bytes]:
    """Uses Popen, because asyncio's subprocesses install a process-wide child watcher."""
    return subprocess.Popen(
        # The child imports from where this process does, and never from the working directory.
        [sys.executable, "-P", "-m", name, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": search_path(*sys.path), **variables},
        start_new_session=True,  # Ctrl-C is for the agent, which then ends the child in order
    )


def search_path(*entries: str | None) -> str:
    return os.pathsep.join(filter(None, entries))
