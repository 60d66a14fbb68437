"""The 20 ms grid that makes a sensor's histogram count time, whatever the sensor's rate."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from accelscope.model.readings import Trace

STEP_US = 20_000


class Held(NamedTuple):
    samples: NDArray[np.float64]  # one for each grid point that a reading covers
    missed_seconds: float


class TimeGrid:
    """Holds each reading of one sensor until the next, across traces."""

    def __init__(self) -> None:
        self._last: tuple[int, float] | None = None

    def feed(self, trace: Trace) -> Held:
        # A plain loop: a trace has 1 to 50 readings, too few to pay for a dozen NumPy calls.
        values, repeats, missed_us = [], [], 0
        max_hold_us = int(min(trace.max_hold_seconds, 1e9) * 1e6)  # ints compare faster
        if self._last is not None or trace.times_us:
            start, value = self._last or (trace.times_us[0], math.nan)
            if not trace.continues:
                value = math.nan
            for end, next_value in zip(trace.times_us, trace.values, strict=True):
                if end > start:
                    if end - start > max_hold_us or value != value:  # NaN
                        missed_us += end - start
                    else:
                        values.append(value)
                        repeats.append(end // STEP_US - start // STEP_US)
                start, value = end, next_value
            self._last = start, value
        return Held(np.array(values, np.float64).repeat(repeats), missed_us / 1e6)
