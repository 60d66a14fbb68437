"""Keeps a child running, from the start or a resume until the next pause."""

import asyncio
import logging
import time

from msgspec import structs

from accelscope.config.schema import Nvml
from accelscope.model import agent_metrics, reasons
from accelscope.model.readings import TICK_SECONDS
from accelscope.sources.base import first_of, next_tick
from accelscope.sources.custody import Custody
from accelscope.sources.nvml.messages import Failed, Orders
from accelscope.sources.nvml.process import Child
from accelscope.sources.nvml.quarantine import Quarantine
from accelscope.sources.nvml.roster import Roster
from accelscope.sources.nvml.scout import scout
from accelscope.sources.nvml.sleep import Naps
from accelscope.sources.nvml.watch import Watch

log = logging.getLogger(__name__)

MAX_PROCESSES = 2  # each may get stuck

_ASLEEP = Failed(reasons.ASLEEP.text, "asleep")
_HANGS = Failed(reasons.DRIVER_HANGS.text, "hung")
_STUCK = Failed(reasons.STUCK.text, "hung")
_FOUND = Failed(reasons.STARTING.text)
_STABLE_SECONDS = 60.0


class Backoff:
    def __init__(self, first_seconds: float, last_seconds: float) -> None:
        self._first_seconds = self.seconds = first_seconds
        self._last_seconds = max(first_seconds, last_seconds)

    def take(self) -> float:
        seconds, self.seconds = self.seconds, min(2 * self.seconds, self._last_seconds)
        return seconds

    def reset(self) -> None:
        self.seconds = self._first_seconds


class Supervisor:
    def __init__(
        self,
        orders: Orders,
        settings: Nvml,
        roster: Roster,
        custody: Custody,
        quarantine: Quarantine,
    ) -> None:
        self._orders = orders
        self._settings = settings
        self._roster = roster
        self._custody = custody
        self._quarantine = quarantine
        self._naps = Naps(orders.sysfs, settings.sleep_after) if orders.let_sleep else None
        self._retry = Backoff(1, 60)
        self._hang_patience = Backoff(settings.hang_timeout, 3600)  # it may only be slow to start
        self._rescan = Backoff(settings.rescan_interval, 600)

    async def run(self) -> None:
        while True:
            failure = await self._attach()
            if failure is _FOUND:
                continue
            self._roster.all_down(failure.status, failure.reason)
            await asyncio.sleep(
                TICK_SECONDS if failure in (_ASLEEP, _STUCK) else self._retry.take()
            )

    async def _attach(self) -> Failed:
        if self._naps and self._naps.should_stay_away(time.monotonic()):
            return _ASLEEP
        if len(self._custody.holders()) >= MAX_PROCESSES:
            return _STUCK
        try:
            child = self._start(self._current_orders())
        except OSError as error:
            return Failed(f"cannot start the driver's process: {error}")
        began = time.monotonic()
        watch = Watch(self._roster, self._orders.selection, self._quarantine)
        try:
            failure = await first_of(watch.follow(child), self._guard(watch), self._look(watch))
        finally:
            await child.stop()
        now = time.monotonic()
        set_aside = self._quarantine.child_ended(child.crashed, now)
        if set_aside or (watch.polled_at or began) - began > _STABLE_SECONDS:
            self._retry.reset()
        if failure is None or failure is _HANGS:
            self._roster.sink.increase(agent_metrics.DRIVER_RESTARTS, (), 1)
        return failure or Failed(f"{reasons.DIED.text}: {child.ending}")

    def _start(self, orders: Orders) -> Child:
        return Child(orders, self._settings.library_dirs, self._custody)

    def _current_orders(self, on_trial: int | None = None) -> Orders:
        return structs.replace(
            self._orders,
            quarantined=tuple(self._quarantine.indexes - {on_trial}),
            take_turns_seconds=self._quarantine.take_turns_seconds(time.monotonic()),
        )

    async def _guard(self, watch: Watch) -> Failed:
        """Returns when the child should end."""
        while True:
            await next_tick()
            now = time.monotonic()
            if watch.hung_seconds(now) > self._hang_patience.seconds:
                self._hang_patience.take()
                return _HANGS
            if watch.polled_at is not None and not watch.any_hangs(now):
                self._hang_patience.reset()
            if self._naps and self._naps.should_release(watch.idle, now):
                return _ASLEEP

    async def _look(self, watch: Watch) -> Failed:
        """Returns when a new child would read a GPU that this one does not."""
        absent_at = time.monotonic()
        while True:
            await asyncio.sleep(self._settings.rescan_interval)
            if not watch.has_absent():
                if time.monotonic() - absent_at > _STABLE_SECONDS:
                    self._rescan.reset()
                continue
            await asyncio.sleep(self._rescan.take() - self._settings.rescan_interval)
            # First with no GPU on trial, whose crash could hide another that has come back.
            trials = [None, *self._quarantine.indexes]
            if any([await self._finds_more(watch, on_trial) for on_trial in trials]):
                return _FOUND
            absent_at = time.monotonic()

    async def _finds_more(self, watch: Watch, on_trial: int | None) -> bool:
        # While a GPU hangs, a new child may never start, and the others would be lost with it.
        is_safe = not watch.any_hangs(time.monotonic())
        if not (is_safe and watch.has_absent() and len(self._custody.holders()) < MAX_PROCESSES):
            return False
        try:
            found = await scout(self._start, self._current_orders(on_trial), watch.read_uuids)
        except OSError:
            return False
        found = [identity for identity in found if identity.uuid not in watch.read_uuids]
        for identity in found:
            log.info("gpu %d (%s) can be read again", identity.index, identity.uuid)
            self._quarantine.indexes.discard(identity.index)
        return bool(found)
