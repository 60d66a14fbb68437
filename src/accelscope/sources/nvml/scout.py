"""Looks for absent GPUs from a second process, so that the others miss no reading.

NVML lists the GPUs once, when it starts, and a GPU in quarantine may crash whoever tries it.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from accelscope.model.readings import Identity
from accelscope.sources.nvml.messages import Excluded, Failed, Orders, Polled, Started, Unreachable
from accelscope.sources.nvml.process import Child
from accelscope.sources.nvml.watch import START_SECONDS


async def scout(
    start: Callable[[Orders], Child], orders: Orders, read_uuids: set[str]
) -> list[Identity]:
    """The GPUs, other than those, that give a reading under these orders."""
    selection = replace(orders.selection, exclude=(*orders.selection.exclude, *read_uuids))
    child = start(structs.replace(orders, selection=selection, take_turns_seconds=0.0))
    found: dict[int, Identity | None] = {}
    count = None
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                while len(found) != count:
                    match await child.receive():
                        case None | Failed():
                            break
                        case Started(listed):
                            count = listed
                        case Polled(reading):
                            found[reading.identity.index] = reading.identity
                        case Excluded(index) | Unreachable(index):
                            found[index] = None
    finally:
        await child.stop()
    return list(filter(None, found.values()))
