"""Asks a scheduler for its allocations, again and again."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from accelscope.model import reasons
from accelscope.model.readings import Sink
from accelscope.model.workloads import Allocation

log = logging.getLogger(__name__)

TRUST_SECONDS = 60.0
"""How long the last answer stands. Pods run on while their kubelet restarts."""

_FIRST_ANSWER_SECONDS = 0.5  # the first scrape and snapshot wait for each source's first word


class NoAllocationsError(Exception):
    """Its text is a reason, as `model.reasons` words it."""

    def __init__(self, reason: str, readable: list[Allocation] | None = None) -> None:
        super().__init__(reason)
        self.readable = readable
        """The rest, where only a part is unknown."""


class AllocationSource:
    def __init__(
        self, name: str, ask: Callable[[], Awaitable[list[Allocation]]], interval_seconds: float
    ) -> None:
        self.name = name
        self._ask = ask
        self._interval_seconds = interval_seconds

    async def run(self, sink: Sink) -> None:
        loop = asyncio.get_running_loop()
        late = loop.call_later(
            _FIRST_ANSWER_SECONDS, sink.source_status, self.name, reasons.SCHEDULER_SLOW.text
        )
        answered_at, failure = time.monotonic(), None
        try:
            while True:
                try:
                    sink.put_allocations(self.name, await self._ask())
                    answered_at, failure = time.monotonic(), None
                except NoAllocationsError as error:
                    if failure != str(error):
                        log.warning("Allocations from %s are unknown: %s", self.name, error)
                    failure = str(error)
                    if error.readable is not None or time.monotonic() - answered_at > TRUST_SECONDS:
                        sink.put_allocations(self.name, error.readable or [])
                late.cancel()
                sink.source_status(self.name, failure)
                await asyncio.sleep(self._interval_seconds)
        finally:
            late.cancel()
