"""Gathers a log's rows, a block at a time, into each GPU's readings on a clean timeline."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from accelscope.model.device_metrics import SIGNALS
from accelscope.model.errors import LogError
from accelscope.model.readings import Gauges, PowerMethod, memory_signals
from accelscope.sources.smilog import ADVICE, columns
from accelscope.sources.smilog.gpus import LoggedGpu, look_interleaved
from accelscope.sources.smilog.rows import Layout, Notes, Row, RowReader
from accelscope.sources.smilog.timeline import GapFinder, Readings, Times, Values

BLOCK_ROWS = 8192
_COARSE_US = 60 * 10**6


@dataclass(frozen=True, slots=True)
class Stretch:
    """One GPU's rows in a block."""

    gpu: LoggedGpu
    positions: NDArray[np.intp]  # of those rows in the block
    signals: dict[str, Values]
    power: Readings
    power_method: PowerMethod | None
    utilization: Readings

    def gauges(self, row: int) -> Gauges:
        values = {k: float(v[row]) for k, v in self.signals.items() if not np.isnan(v[row])}
        if "memory_used_bytes" in values and "memory_total_bytes" in values:
            values |= memory_signals(values["memory_used_bytes"], values["memory_total_bytes"])
        return Gauges(values, {name: "not in the log" for name in SIGNALS if name not in values})


class Block(NamedTuple):
    times_us: Times  # of every row, in the file's order
    stretches: list[Stretch]
    has_power_column: bool
    bytes_read: int


class _History:
    """What one GPU's next stretch needs to know of those before."""

    def __init__(self) -> None:
        self.logged_us: int | None = None
        self.clean_us = 0
        self.power = GapFinder()
        self.utilization = GapFinder()


class Log:
    """An open log. Iterate once; then `notes` says what was left out."""

    def __init__(self, path: Path) -> None:
        self._name = str(path)
        try:
            self._file = path.open(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise LogError(f"{path}: {error.strerror}") from None
        self.notes = Notes()
        self._histories: defaultdict[LoggedGpu, _History] = defaultdict(_History)

    def close(self) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[Block]:
        rows: list[Row] = []
        for row in RowReader(self._file, self._name, self.notes):
            # Rows that share a timestamp stay in one block, up to a bound.
            if rows and (
                row.layout is not rows[0].layout
                or (len(rows) >= BLOCK_ROWS and row.time_us != rows[-1].time_us)
                or len(rows) >= 4 * BLOCK_ROWS
            ):
                yield self._block(rows)
                rows = []
            rows.append(row)
        yield self._block(rows)

    def _block(self, rows: list[Row]) -> Block:
        layout = rows[0].layout
        times = np.array([row.time_us for row in rows], np.int64)
        table = np.array([row.values for row in rows], np.float64)
        positions = defaultdict(list)
        for position, row in enumerate(rows):
            positions[row.gpu].append(position)
        stretches = [
            self._stretch(layout, gpu, np.array(own), times[own], table[own])
            for gpu, own in positions.items()
        ]
        has_power = any(name in columns.POWER_COLUMNS for name in layout.numeric)
        position = os.lseek(self._file.fileno(), 0, os.SEEK_CUR) if self._file.seekable() else 0
        return Block(times, stretches, has_power, position)

    def _stretch(
        self,
        layout: Layout,
        gpu: LoggedGpu,
        positions: NDArray[np.intp],
        times: Times,
        table: Values,
    ) -> Stretch:
        signals, method = self._signals(layout, table)
        steps = np.diff(times)
        if np.mean(steps == 0 if len(steps) else 0) > 0.3 and not (times % _COARSE_US).any():
            raise LogError(
                f"{self._name}: the timestamps have lost their seconds, as when a spreadsheet "
                "saves them; use the original log, or format that column as hh:mm:ss.000"
            )
        if not layout.identifying and look_interleaved(times, signals):
            raise LogError(
                f"{self._name}: the rows seem to come from several GPUs, and no index, uuid or "
                f"bus id column tells them apart. {ADVICE}"
            )
        history = self._histories[gpu]
        times = self._forward(history, self._spread(times))
        power = history.power.readings(times, signals.get("power_consumption"))
        utilization = history.utilization.readings(times, signals.get("gpu_utilization"))
        return Stretch(gpu, positions, signals, power, method, utilization)

    def _signals(
        self, layout: Layout, table: Values
    ) -> tuple[dict[str, Values], PowerMethod | None]:
        signals: dict[str, Values] = {}
        method = None
        for name, cells in zip(layout.numeric, table.T, strict=True):
            column = columns.NUMERIC[name]
            is_power = name in columns.POWER_COLUMNS
            if is_power and method is not None:
                continue
            signal = "power_consumption" if is_power else column.signal
            values = cells * column.factor
            impossible = (values < SIGNALS[signal].low) | (values > SIGNALS[signal].high)
            if impossible.any():
                example = f"{name} of {cells[impossible][0]:g}"
                self.notes.add("impossible value left out", example, int(impossible.sum()))
                values[impossible] = np.nan
            if not np.isnan(values).all():
                signals[signal] = values
                method = columns.POWER_COLUMNS.get(name, method)
        return signals, method

    def _spread(self, times: Times) -> Times:
        """Rows whose timestamps were rounded to the same value share that unit of time evenly."""
        steps = np.diff(times)
        if (steps != 0).all() or not (steps > 0).any():
            return times
        unit_us = min(int(steps[steps > 0].min()), 10**6)
        if unit_us >= 10**5:
            self.notes.add(
                "coarse timestamps", f"rows share a time, in steps of {unit_us / 1e6:g} s", 0
            )
        starts = np.flatnonzero(np.concatenate([[True], steps != 0]))
        sizes = np.diff(starts, append=len(times))
        ranks = np.arange(len(times)) - starts.repeat(sizes)
        spread: Times = times + ranks * unit_us // sizes.repeat(sizes)
        return spread

    def _forward(self, history: _History, times: Times) -> Times:
        """The times on a clock that never goes back. nvidia-smi's does when summer time ends."""
        steps = np.diff(times, prepend=times[0] if history.logged_us is None else history.logged_us)
        n_back = int((steps < 0).sum())
        if n_back and (n_back >= (steps > 0).sum() or n_back > max(3, len(steps) // 20)):
            raise LogError(
                f"{self._name}: the rows are not in order of time; sort them oldest first"
            )
        if n_back:
            example = f"by {-steps[steps < 0][0] / 1e6:g} s, counted as no time"
            self.notes.add("the clock goes back", example, n_back)
        clean: Times = history.clean_us + steps.clip(min=0).cumsum()
        history.logged_us, history.clean_us = int(times[-1]), int(clean[-1])
        return clean
