"""Has a child parse a capture, so that a file that is too much cannot harm the agent."""

import asyncio
import os
import signal

import msgspec

from accelscope.config.schema import Xla
from accelscope.sources.workers import in_thread, start_module
from accelscope.xla.captures import Capture
from accelscope.xla.messages import Answer, Orders, Refusal

_MODULE = "accelscope.xla.child"


async def parse(capture: Capture, settings: Xla) -> Answer:
    orders = Orders(
        tuple(os.fsencode(trace.path) for trace in capture.traces),
        settings.max_file_mib << 20,
        settings.max_memory_mib << 20,
        settings.timeout,
        settings.peak_teraflops and settings.peak_teraflops * 1e12,
        settings.peak_gigabytes_per_second and settings.peak_gigabytes_per_second * 1e9,
    )
    child = start_module(_MODULE)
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
