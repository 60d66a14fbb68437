"""Plays a log through the live pipeline. Histograms and energy count the log's time, not ours."""

import asyncio
import logging
import time
from bisect import bisect_right
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np

from accelscope.config.schema import Replay
from accelscope.model.errors import LogError
from accelscope.model.readings import (
    TICK_SECONDS,
    DeviceReading,
    Identity,
    Sink,
    Trace,
    longest_hold_seconds,
)
from accelscope.model.selection import DeviceSelection
from accelscope.sources.smilog.stretches import Block, Log, Stretch
from accelscope.sources.smilog.timeline import MAX_HOLD_US, PowerIntegral, Readings, Times

log = logging.getLogger(__name__)

LINGER_SECONDS = 10.0
"""The last row stays on show this long, so that a scrape can see even a log of one row."""

_FIRST_PASS_US = 250_000
_FRAME_SECONDS = 0.25


class _Player:
    """One GPU's place in the log."""

    def __init__(self) -> None:
        self._integral = PowerIntegral()

    def play(self, sink: Sink, stretch: Stretch, start: int, end: int) -> None:
        """Deliver the stretch's rows from `start` up to `end`."""
        identity = stretch.gpu.identity
        sink.put_device(DeviceReading(identity, stretch.gauges(end - 1)))
        for run in _runs(stretch.power, start, end):
            joules = self._integral.holds(run).joules
            sink.put_device(
                DeviceReading(identity, None, joules, _trace(run), stretch.power_method)
            )
        for run in _runs(stretch.utilization, start, end):
            sink.put_device(DeviceReading(identity, utilization_percent=_trace(run)))


def _runs(readings: Readings, start: int, end: int) -> list[Readings]:
    """The readings in those rows, cut at each gap."""
    first, last = readings.rows.searchsorted([start, end]).tolist()
    cuts = sorted({first, last, *(first + np.flatnonzero(readings.after_gap[first:last])).tolist()})
    return [readings.part(slice(a, b)) for a, b in pairwise(cuts)]


def _trace(run: Readings) -> Trace:
    return Trace(run.times_us.tolist(), run.values.tolist(), continues=not run.after_gap[0])


class ReplaySource:
    name = "replay"

    def __init__(self, settings: Replay, selection: DeviceSelection) -> None:
        assert settings.file is not None
        self._path = Path(settings.file)
        self._settings = settings
        self._selection = selection
        self._shown: dict[str, Identity] = {}
        # The first block is read now, so that a file which is no log stops the start.
        self._open()
        try:
            self._first: Block | None = next(self._blocks)
        except LogError:
            self._log.close()
            raise

    def _open(self) -> None:
        self._log = Log(self._path)
        self._blocks = iter(self._log)

    async def run(self, sink: Sink) -> None:
        log.info("Replaying %s at %gx; no real GPU is read", self._path, self._settings.speed)
        try:
            await self._play(sink)
            for note in self._log.notes.lines():
                log.warning("%s: %s", self._path, note)
            while self._settings.loop:
                await self._wait(sink, time.monotonic() + _FRAME_SECONDS)
                self._open()
                await self._play(sink)
            reason = "the log has ended"
            log.info("The log has ended. Its histograms and energy stay, and its gauges will go.")
            await self._wait(sink, time.monotonic() + LINGER_SECONDS)
        except LogError as error:
            reason = str(error)
            log.error("The replay stops: %s", reason)
        for identity in self._shown.values():
            sink.device_down(identity, "ended", reason)
        sink.source_status(self.name, reason)

    async def _play(self, sink: Sink) -> None:
        players: dict[str, _Player] = {}
        due, last_us = time.monotonic(), None
        with closing(self._log):
            while block := self._first or await asyncio.to_thread(next, self._blocks, None):
                self._first = None
                offsets_us = _offsets_us(block, last_us)
                due_times = due + offsets_us / 1e6 / self._settings.speed
                if last_us is None:  # the first rows of all GPUs appear together
                    firsts = (int(stretch.positions[0]) for stretch in block.stretches)
                    due_times[: 1 + max(p for p in firsts if offsets_us[p] <= _FIRST_PASS_US)] = due
                await self._play_block(sink, block, due_times.tolist(), players)
                due, last_us = float(due_times[-1]), int(block.times_us[-1])

    async def _play_block(
        self, sink: Sink, block: Block, due_times: list[float], players: dict[str, _Player]
    ) -> None:
        done = 0
        while done < len(due_times):
            await self._wait(sink, due_times[done])
            upto = max(done + 1, bisect_right(due_times, time.monotonic()))
            for stretch in block.stretches:
                identity = stretch.gpu.identity
                start, end = stretch.positions.searchsorted([done, upto]).tolist()
                if start < end and self._selection.allows(identity.index, identity.uuid):
                    self._shown[identity.uuid] = identity
                    players.setdefault(identity.uuid, _Player()).play(sink, stretch, start, end)
            sink.source_status(self.name, None)
            done = upto
            if done < len(due_times):
                await asyncio.sleep(min(_FRAME_SECONDS, due_times[-1] - time.monotonic()))

    async def _wait(self, sink: Sink, until: float) -> None:
        """Wait, and keep the GPUs from being taken for hung."""
        while True:
            for identity in self._shown.values():
                sink.put_device(DeviceReading(identity))
            if (left := until - time.monotonic()) <= 0:
                return
            await asyncio.sleep(min(left, TICK_SECONDS))


def _offsets_us(block: Block, last_us: int | None) -> Times:
    """When each row plays, after the previous block's last. A gap in the log is not waited out."""
    spacings = [np.diff(block.times_us[stretch.positions]) for stretch in block.stretches]
    usual_us = max((float(np.median(each)) for each in spacings if len(each)), default=0.0)
    limit_us = min(int(1e6 * longest_hold_seconds(usual_us / 1e6)), MAX_HOLD_US)
    steps = np.diff(block.times_us, prepend=block.times_us[0] if last_us is None else last_us)
    steps[np.abs(steps) > limit_us] = 0
    return np.maximum.accumulate(steps.cumsum().clip(min=0))
