"""Reads the extras that the orders name from one GPU, and no others."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

from accelscope.model import reasons
from accelscope.model.device_metrics import MAX_MEMORY_BYTES, MAX_WATTS
from accelscope.model.readings import Extras
from accelscope.sources.nvml.child.driver import Attempt, Driver, DriverError
from accelscope.sources.nvml.child.extras import peers, tables
from accelscope.sources.nvml.child.extras.spans import BitCounts, Rate
from accelscope.sources.nvml.child.fields import FieldBatch
from accelscope.sources.nvml.child.gpm import Gpm
from accelscope.sources.nvml.child.signals import SignalReader, Table, Values
from accelscope.sources.nvml.messages import Orders

T = TypeVar("T")

_MASK, _EVENTS = "clock_event_mask", "clock_events"
_TIMED_AS = "extra_signals"
_HIGHEST = {  # by the unit that ends a name
    "percent": 100,
    "watts": MAX_WATTS,
    "bytes": MAX_MEMORY_BYTES,
    "celsius": 200,
    "mhz": 5e4,
    "second": 1e10,
    "state": 15,  # 32 is NVML_PSTATE_UNKNOWN
}


class ExtraReader:
    def __init__(self, driver: Driver, handle: Any, index: int, orders: Orders) -> None:
        self._driver = driver
        self._names = orders.extras.names
        self._events = None
        if _EVENTS in self._names:
            self._names |= {_MASK}
            self._events = BitCounts(_EVENTS, orders.extras.event_window_seconds)
        self.instance_gpm_ids = self._named(tables.GPM_ACTIVITY)
        self.gpm_ids = self.instance_gpm_ids | self._named(tables.GPM_TRAFFIC)
        self._every_interval = SignalReader(self._rows(tables.EVERY_INTERVAL), driver, handle)
        self._slow_signals = SignalReader(self._rows(tables.EVERY_SLOW_INTERVAL), driver, handle)
        self._field_ids = self._named(tables.FIELDS)
        self._fields = FieldBatch(driver, handle, list(self._field_ids.values()))
        self._rates = {n: Rate(driver, handle, of) for n, of in self._named(tables.RATES).items()}
        self._peers = peers.Peers(handle, index, orders) if peers.NAME in self._names else None
        self._text_reads = {
            name: Attempt(partial(read, driver, handle))
            for name, read in self._named(tables.TEXTS).items()
        }
        self._texts: dict[str, str] = {}
        self._slow: tuple[Values, dict[str, str]] = {}, {}
        self._is_slow_owed = True

    def prime(self) -> None:
        for rate in self._rates.values():
            rate()

    def poll(self, gpm: Gpm, gauges_due: bool, slow_due: bool) -> Extras | None:
        """Extras go with the gauges, so the slow ones wait for those."""
        self._is_slow_owed |= slow_due
        if not gauges_due:
            return None
        with self._driver.timed_as(_TIMED_AS):
            if self._is_slow_owed:
                self._slow, self._is_slow_owed = self._read_slow(), False
            values, missing = dict(self._slow[0]), dict(self._slow[1])
            self._every_interval.read(values, missing)
        _note({name: gpm.answers[i] for name, i in self.gpm_ids.items()}, values, missing)
        _drop_impossible(values, missing)
        if self._events is not None:
            if _MASK in values:
                values.update(self._events.add(int(values[_MASK]), time.monotonic()))
            else:
                missing[_EVENTS] = missing[_MASK]
        return Extras(values, dict(self._texts), missing)

    def read_instance(self, device: Any, gpm: Gpm) -> Extras:
        values: Values = {}
        missing: dict[str, str] = {}
        with self._driver.timed_as(_TIMED_AS):
            SignalReader(self._rows(tables.MEMORY), self._driver, device).read(values, missing)
        _note({name: gpm.answers[i] for name, i in self.instance_gpm_ids.items()}, values, missing)
        _drop_impossible(values, missing)
        return Extras(values, missing=missing)

    def _named(self, table: Mapping[str, T]) -> dict[str, T]:
        return {name: row for name, row in table.items() if name in self._names}

    def _rows(self, table: Table) -> Table:
        return {names: ways for names, ways in table.items() if self._names.intersection(names)}

    def _read_slow(self) -> tuple[Values, dict[str, str]]:
        values: Values = {}
        missing: dict[str, str] = {}
        self._slow_signals.read(values, missing)
        if self._field_ids:
            _note(dict(zip(self._field_ids, self._fields(), strict=True)), values, missing)
        _note({name: rate() for name, rate in self._rates.items()}, values, missing)
        if self._peers is not None:
            self._peers.read(values, missing)
        # Each is kept once read. They become labels, and one that came and went would split series.
        for name in self._text_reads.keys() - self._texts.keys():
            if (text := self._text_reads[name]()) is None:
                missing[name] = str(self._text_reads[name].error)
            else:
                self._texts[name] = text
        return values, missing


def _note(
    answers: Mapping[str, float | str | DriverError], values: Values, missing: dict[str, str]
) -> None:
    for name, answer in answers.items():
        if isinstance(answer, str | DriverError):
            missing[name] = str(answer)
        else:
            values[name] = answer


def _drop_impossible(values: Values, missing: dict[str, str]) -> None:
    for name, value in list(values.items()):
        if not 0 <= value <= _HIGHEST.get(name.rpartition("_")[2], 2**63):
            missing[name] = f"{reasons.IMPOSSIBLE.text}: {values.pop(name):g}"
