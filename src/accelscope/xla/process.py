"""Keeps a folder that hangs, or a file that is too much, away from the event loop."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import msgspec

from accelscope.config.schema import Xla
from accelscope.xla.captures import Capture
from accelscope.xla.messages import Answer, Orders, Refusal

T = TypeVar("T")

_MODULE = "accelscope.xla.child"


def in_thread(job: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike asyncio's own threads, one that is stuck on a mount does not hold up the exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(job())
        except Exception as error:  # noqa: BLE001 - a worker's boundary
            future.set_exception(error)

    threading.Thread(target=work, name="accelscope-xla", daemon=True).start()
    return asyncio.wrap_future(future)


async def parse(capture: Capture, settings: Xla) -> Answer:
    orders = Orders(
        tuple(os.fsencode(trace.path) for trace in capture.traces),
        settings.max_file_mib << 20,
        settings.max_memory_mib << 20,
        settings.timeout,
        settings.peak_teraflops and settings.peak_teraflops * 1e12,
        settings.peak_gigabytes_per_second and settings.peak_gigabytes_per_second * 1e9,
    )
    # Popen, because asyncio's subprocesses install a process-wide child watcher.
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", _MODULE],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,
    )
    try:
        async with asyncio.timeout(settings.timeout):
            output, errors = await in_thread(lambda: child.communicate(msgspec.json.encode(orders)))
    except TimeoutError:
        return Refusal("limit", f"{capture.folder}: took longer than xla.timeout")
    finally:
        child.kill()  # the thread reaps it
    if child.returncode == 0:
        answer: Answer = msgspec.json.decode(output, type=Answer)
        return answer
    if child.returncode < 0:
        cause = f"{signal.strsignal(-child.returncode)}; it may need more memory"
    else:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2][:200]
    return Refusal("unreadable", f"{capture.folder}: the parser died: {cause}")
