"""Follows a profiler's log folder, and keeps a summary of its newest good capture."""

import asyncio
import logging
from math import inf
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from accelscope.config.schema import Xla
from accelscope.model.metrics import Family
from accelscope.model.readings import Sink
from accelscope.xla import metrics, process
from accelscope.xla.captures import Capture, find_captures
from accelscope.xla.errors import ProfileError, Reason
from accelscope.xla.families import families
from accelscope.xla.messages import Refusal, Summary

log = logging.getLogger(__name__)

MAX_TRIES = 5

_SETTLE_SECONDS = 5.0


class Watcher:
    name = "xla"

    def __init__(self, settings: Xla) -> None:
        assert settings.watch is not None
        self._settings = settings
        self._root = Path(settings.watch)
        self._listed: set[Capture] = set()
        self._handled: set[Capture] = set()
        self._failure: str | None = None
        self.summary: Summary | None = None
        self.families: tuple[Family, ...] = ()

    async def run(self, sink: Sink) -> None:
        for result in ("ok", *get_args(Reason)):
            sink.increase(metrics.CAPTURES, (result,), 0)
        while True:
            await self.look(sink)
            waiting = self._listed - self._handled
            await asyncio.sleep(min(self._settings.interval, _SETTLE_SECONDS if waiting else inf))

    async def look(self, sink: Sink) -> None:
        """A capture counts as written once two looks in a row find its files the same."""
        captures = await self._list(sink)
        if captures is None:
            return
        ready = [each for each in captures if each in self._listed and each not in self._handled]
        self._listed = set(captures)
        self._handled = (self._handled & self._listed).union(ready)
        for capture in ready[:MAX_TRIES]:  # the newest good one would replace the others anyway
            if await self._take(capture, sink):
                break

    async def _list(self, sink: Sink) -> list[Capture] | None:
        listing = process.in_thread(lambda: find_captures(self._root))
        try:
            if not (await asyncio.wait([listing], timeout=self._settings.timeout))[0]:
                self._report(sink, f"{self._root}: listing it takes longer than xla.timeout")
            captures = await listing
        except OSError as error:
            self._report(sink, f"{self._root}: {error.strerror}")
        except ProfileError as error:
            self._report(sink, str(error))
        else:
            self._report(sink, None)
            return captures
        finally:
            listing.cancel()
        return None

    def _report(self, sink: Sink, failure: str | None) -> None:
        if failure != self._failure:
            if failure is None:
                log.info("Watching %s for XLA captures", self._root)
            else:
                log.warning("Cannot watch for XLA captures yet: %s", failure)
        self._failure = failure
        sink.source_status(self.name, failure)

    async def _take(self, capture: Capture, sink: Sink) -> bool:
        answer = await process.parse(capture, self._settings)
        if isinstance(answer, Refusal):
            sink.increase(metrics.CAPTURES, (answer.reason,), 1)
            log.warning("Left out an XLA capture: %s", answer.message)
            return False
        sink.increase(metrics.CAPTURES, ("ok",), 1)
        log.info("Read the XLA capture %s", "; ".join([str(capture.folder), *answer.notes]))
        self.summary = replace(answer, timestamp=answer.timestamp or capture.modified_ns / 1e9)
        self.families = families(self.summary, self._settings.operations)
        return True
