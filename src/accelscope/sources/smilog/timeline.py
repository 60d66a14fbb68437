"""How long each logged reading stands: until the next, unless that comes after a gap."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from accelscope.model.readings import longest_hold_seconds

MAX_HOLD_US = 3600 * 10**6
_NEIGHBOURS = 10  # spacings on each side that say what is usual

Times = NDArray[np.int64]
Values = NDArray[np.float64]


class Readings(NamedTuple):
    """One signal. Each value holds until the next, unless that one is `after_gap`."""

    rows: NDArray[np.intp]  # positions in the stretch
    times_us: Times
    values: Values
    after_gap: NDArray[np.bool_]

    def part(self, at: slice) -> "Readings":
        return Readings(self.rows[at], self.times_us[at], self.values[at], self.after_gap[at])


class GapFinder:
    """Finds the gaps in one signal: spacings far longer than those around them."""

    def __init__(self) -> None:
        self._recent = np.empty(0, np.int64)

    def readings(self, times_us: Times, values: Values | None) -> Readings:
        if values is None:
            values = np.full(len(times_us), np.nan)
        rows = np.flatnonzero(~np.isnan(values))
        known = np.concatenate([self._recent, times_us[rows]])
        self._recent = known[-_NEIGHBOURS - 1 :]
        spacing = np.diff(known)
        is_gap = spacing > MAX_HOLD_US
        suspects = np.flatnonzero(spacing > 1e6 * longest_hold_seconds(0))
        if len(suspects) and len(spacing) > 1:
            padded = np.pad(spacing.astype(np.float64), _NEIGHBOURS, constant_values=np.nan)
            around = sliding_window_view(padded, 2 * _NEIGHBOURS + 1)[suspects]
            # Sorting puts the padding last. Of two middle spacings, the shorter is the usual one.
            middle = (np.isfinite(around).sum(axis=1) - 1) // 2
            usual_us = np.sort(around, axis=1)[np.arange(len(suspects)), middle]
            holds = np.array([longest_hold_seconds(each) for each in (usual_us / 1e6).tolist()])
            is_gap[suspects] |= spacing[suspects] > 1e6 * holds
        after_gap = np.concatenate([[True], is_gap])[len(known) - len(rows) : len(known)]
        return Readings(rows, times_us[rows], values[rows], after_gap)


class Holds(NamedTuple):
    """The spans between power readings."""

    watts: Values
    seconds: Values
    missed_seconds: float

    @property
    def joules(self) -> float:
        return float((self.watts * self.seconds).sum())


class PowerIntegral:
    """Holds each power reading of one GPU until the next, across stretches."""

    def __init__(self) -> None:
        self._last: tuple[int, float] | None = None

    def holds(self, power: Readings) -> Holds:
        if not len(power.values):
            return Holds(power.values, power.values, 0.0)
        time_us, watts = self._last or (int(power.times_us[0]), 0.0)
        self._last = int(power.times_us[-1]), float(power.values[-1])
        seconds = np.diff(power.times_us, prepend=time_us) / 1e6
        held, gap = np.concatenate([[watts], power.values[:-1]]), power.after_gap
        return Holds(held[~gap], seconds[~gap], float(seconds[gap].sum()))
