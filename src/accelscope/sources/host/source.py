"""Finds the host's probes, runs each when it is due, and says when one stops answering."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from accelscope.config.schema import Config, Paths
from accelscope.model import agent_metrics
from accelscope.model.metrics import Point, gauge
from accelscope.model.readings import SILENCE_SECONDS, TICK_SECONDS, HostReading, Sink
from accelscope.sources.base import ticks
from accelscope.sources.host import counters, infiniband, pressure, rapl, sensors
from accelscope.sources.host.probe import Probe
from accelscope.sources.host.runner import Outcome, Runner

log = logging.getLogger(__name__)

FAILING = gauge("host_probes_failing", "Host sensors and counters that hang or cannot be read.")

_DISCOVERY_SECONDS = 60.0
_ROUND_SECONDS = 0.5  # how long a poll waits for its slowest probe
_SLOW_SECONDS = 0.05  # a probe that took this long is not waited for again
_MAX_DUTY = 0.01  # of a probe that disturbs a device
_MAX_STRETCH_SECONDS = 60.0


@dataclass(slots=True)
class _Slot:
    probe: Probe
    due: float = -math.inf
    started: float | None = None  # while a read is under way
    seconds: float = 0.0
    problem: str | None = None


class HostSource:
    name = "host"

    def __init__(self, config: Config) -> None:
        self._config = config
        self._sysfs = Path(config.path.sysfs)
        self._cpu = counters.Cpu()
        self._rapl: rapl.Rapl | None = None
        self._slots: dict[str, _Slot] = {}
        self._discovery_due = -math.inf
        self._awaited: set[str] = set()
        self._round_over = asyncio.Event()

    async def run(self, sink: Sink) -> None:
        runner = Runner()
        try:
            async for _ in ticks(min(self._config.interval, self._config.host.sensor_interval)):
                start = time.monotonic()
                if start >= self._discovery_due:
                    self._discovery_due = math.inf
                    self._awaited = {"discovery"}
                    runner.submit(lambda: list(self._discover()), self._adopt)
                    await self._finish_round(runner)
                if self._submit_due(runner, sink):
                    await self._finish_round(runner)
                    seconds = time.monotonic() - start
                    sink.observe(agent_metrics.POLL_DURATION, (self.name,), (seconds,))
                self._report(sink)
        finally:
            runner.close()

    async def _finish_round(self, runner: Runner) -> None:
        self._round_over.clear()
        runner.start()
        if not self._awaited:
            return
        timer = asyncio.get_running_loop().call_later(_ROUND_SECONDS, self._round_over.set)
        await self._round_over.wait()
        timer.cancel()

    def _done(self, name: str) -> None:
        self._awaited.discard(name)
        if not self._awaited:
            self._round_over.set()

    def _discover(self) -> Iterator[Probe]:
        config, interval = self._config, self._config.interval
        if config.path.procfs in (psutil.PROCFS_PATH, Paths().procfs):
            yield Probe("cpu", self._cpu, interval)
            yield Probe("memory", counters.memory, interval)
            yield Probe("load", counters.load, interval)
            disks = counters.physical_disks(self._sysfs)
            yield Probe("disks", partial(counters.disks, disks), interval)
            excluded = config.host.exclude_interfaces
            yield Probe("network", partial(counters.network, excluded), interval)
        else:
            yield Probe("psutil", _refuse_other_procfs, interval)
        yield from pressure.discover(Path(config.path.procfs), interval)
        if self._rapl is None and (domains := rapl.find_domains(self._sysfs)):
            self._rapl = rapl.Rapl(domains)
        if self._rapl is not None:
            yield Probe("rapl", self._rapl, 0)  # on every tick, for its histogram
        yield from infiniband.discover(self._sysfs, interval)
        host = config.host
        yield from sensors.discover(self._sysfs, host.sensor_interval, host.exclude_sensors)

    def _adopt(self, outcome: Outcome) -> None:
        self._discovery_due = time.monotonic() + _DISCOVERY_SECONDS
        self._done("discovery")
        if isinstance(outcome.value, Exception):
            log.warning("Cannot list the host's sensors: %s", outcome.value)
            return
        known, self._slots = self._slots, {}
        for probe in outcome.value:
            slot = self._slots[probe.name] = known.get(probe.name) or _Slot(probe)
            slot.probe = probe

    def _submit_due(self, runner: Runner, sink: Sink) -> bool:
        now = time.monotonic()
        due = [s for s in self._slots.values() if s.started is None and now >= s.due]
        for slot in sorted(due, key=lambda slot: slot.seconds):  # the slow ones go last
            slot.started = now
            runner.submit(slot.probe.read, partial(self._deliver, sink, slot))
        self._awaited = {slot.probe.name for slot in due if slot.seconds < _SLOW_SECONDS}
        return bool(due)

    def _deliver(self, sink: Sink, slot: _Slot, outcome: Outcome) -> None:
        probe, reading, period = slot.probe, outcome.value, slot.probe.period_seconds
        if probe.disturbs:
            period = max(period, min(outcome.seconds / _MAX_DUTY, _MAX_STRETCH_SECONDS))
        assert slot.started is not None
        slot.due = slot.started + period - min(period, TICK_SECONDS) / 2  # the nearest tick
        slot.started, slot.seconds = None, outcome.seconds
        if isinstance(reading, Exception):
            _set_problem(slot, str(reading))
            reading = HostReading()
        else:
            _set_problem(slot, next(iter(reading.missing.values()), None))
        sink.put_host(probe.name, reading, period)
        self._done(probe.name)

    def _report(self, sink: Sink) -> None:
        now = time.monotonic()
        for slot in self._slots.values():
            if slot.started is not None and now - slot.started > SILENCE_SECONDS:
                _set_problem(slot, "the read hangs")
        failing = sum(slot.problem is not None for slot in self._slots.values())
        sink.put_host("failing", HostReading([Point(FAILING, (), failing)]), TICK_SECONDS)
        works = failing < len(self._slots)
        sink.source_status(self.name, None if works else "nothing on the host can be read")


def _set_problem(slot: _Slot, problem: str | None) -> None:
    if problem is not None and slot.problem is None:
        log.info("Host probe %s is left out: %s", slot.probe.name, problem)
    elif problem is None and slot.problem is not None:
        log.info("Host probe %s answers again", slot.probe.name)
    slot.problem = problem


def _refuse_other_procfs() -> HostReading:
    raise ValueError("psutil's root is process-wide: set psutil.PROCFS_PATH to path.procfs")
