"""One accelerator's state. It keeps its identity and totals when it fails, and loses its gauges."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace

from accelscope.histogram.grid import TimeGrid
from accelscope.histogram.ramp import RampMeter
from accelscope.model import device_metrics as table
from accelscope.model.metrics import Point
from accelscope.model.readings import (
    SILENCE_SECONDS,
    DeviceReading,
    Gauges,
    Identity,
    PowerMethod,
    Status,
    Trace,
)
from accelscope.model.snapshot import STATE_FIELDS, DeviceSnapshot, HardwareUtilizationState
from accelscope.store.totals import Totals

log = logging.getLogger(__name__)


class Device:
    def __init__(self, identity: Identity, totals: Totals) -> None:
        self.identity = identity
        self._labels = (identity.kind, str(identity.index), identity.uuid)
        self._totals = totals
        self._status: Status = "ok"
        self._reason = "not read yet"
        self._heard_at = math.inf
        self._gauges = Gauges({})
        self._power_method: PowerMethod | None = None
        self._power_grid = TimeGrid()
        self._ramp: RampMeter | None = None
        self._utilization_grid = TimeGrid()
        totals.increase(table.REJECTED, self._labels, 0)

    def put(self, reading: DeviceReading, now: float) -> None:
        self.identity = replace(reading.identity, index=self.identity.index)
        self._heard_at = now
        self._set_status("ok", f"not given by the {self.identity.source} source")
        if reading.gauges is not None:
            self._gauges = self._checked(reading.gauges)
        if reading.energy_joules is not None:
            self._totals.increase(table.ENERGY, self._labels, reading.energy_joules)
        if reading.power is not None:
            self._add_power(self._within(reading.power, table.MAX_WATTS), reading.power_method)
        if reading.utilization_percent is not None:
            held = self._utilization_grid.feed(self._within(reading.utilization_percent, 100))
            self._totals.observe(table.UTILIZATION_SAMPLES, self._labels, held.samples / 100)

    def mark_down(self, status: Status, reason: str) -> None:
        self._set_status(status, reason)
        self._gauges = Gauges({})

    def check_silence(self, now: float) -> None:
        if self._status == "ok" and now - self._heard_at > SILENCE_SECONDS:
            self._set_status("hung", f"no answer for over {SILENCE_SECONDS:g} s")

    def snapshot(self) -> DeviceSnapshot:
        gauges = self._gauges if self._status == "ok" else Gauges({})
        state = {name: gauges.values[name] for name in STATE_FIELDS if name in gauges.values}
        missing = {
            name: gauges.missing.get(name, self._reason)
            for name in STATE_FIELDS
            if name not in state
        }
        it = self.identity
        return DeviceSnapshot(
            it.kind,
            it.index,
            it.uuid,
            it.model,
            self._status,
            HardwareUtilizationState(**state),
            missing,
        )

    def points(self) -> Iterator[Point]:
        it, labels = self.identity, self._labels
        yield Point(table.INFO, (*labels, it.model, it.pci_bus_id, it.driver_version, it.source), 1)
        yield Point(table.UP, labels, float(self._status == "ok"))
        if self._power_method is not None:
            yield Point(table.POWER_METHOD, (*labels, self._power_method), 1)
        if self._status == "ok":
            for name, value in self._gauges.values.items():
                signal = table.SIGNALS[name]
                yield Point(signal.metric, labels + signal.labels, value / signal.divisor)

    def _set_status(self, status: Status, reason: str) -> None:
        if status != self._status:
            level = logging.INFO if status in ("ok", "ended") else logging.WARNING
            detail = "answers again" if status == "ok" else f"is {status}: {reason}"
            log.log(level, "%s %s (%s) %s", *self._labels, detail)
        self._status, self._reason = status, reason

    def _checked(self, gauges: Gauges) -> Gauges:
        values, missing = {}, dict(gauges.missing)
        for name, value in gauges.values.items():
            signal = table.SIGNALS[name]
            if signal.low <= value <= signal.high:
                values[name] = float(value)
            else:
                missing[name] = f"impossible reading: {value:g}"
                self._totals.increase(table.REJECTED, self._labels, 1)
        return Gauges(values, missing)

    def _within(self, trace: Trace, high: float) -> Trace:
        """The trace with each impossible value turned into unknown time."""
        impossible = sum(value < 0 or value > high for value in trace.values)
        if not impossible:
            return trace
        self._totals.increase(table.REJECTED, self._labels, impossible)
        return replace(trace, values=[v if 0 <= v <= high else math.nan for v in trace.values])

    def _add_power(self, trace: Trace, method: PowerMethod | None) -> None:
        if method != self._power_method:
            self._power_method = method
            # The slope of a 1 s average says little about the slope of the power.
            self._ramp = None if method == "average" else RampMeter(polled=method != "buffer")
        held = self._power_grid.feed(trace)
        self._totals.observe(table.POWER_SAMPLES, self._labels, held.samples)
        self._totals.increase(table.POWER_MISSED, self._labels, held.missed_seconds)
        if self._ramp is not None and (rates := self._ramp.feed(trace)):
            self._totals.observe(table.POWER_RAMP, self._labels, rates)
