"""What a source is, and the clock that sources poll by."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Protocol

from accelscope.model.readings import Sink
from accelscope.sources.schedule import Schedule


class Source(Protocol):
    name: str

    async def run(self, sink: Sink) -> None:
        """Deliver readings until cancelled, without ever blocking the loop."""


async def ticks(interval_seconds: float) -> AsyncIterator[bool]:
    """Yield at once and then on each tick: True when the gauges are due."""
    schedule = Schedule(interval_seconds)
    while True:
        yield schedule.take(time.monotonic())
        await asyncio.sleep(schedule.next_tick - time.monotonic())
