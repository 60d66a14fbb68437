"""How fast power changes, from real readings over real elapsed time."""

import math
from collections import deque

from accelscope.model.readings import Trace

MIN_WINDOW_US = 100_000
# A slower sensor hides the shape of a change, so any rate would be a guess.
MAX_REFRESH_US = 200_000
_JITTER = 1.05


class RampMeter:
    """Turns one sensor's traces into absolute rates of change, in units a second.

    A polled sensor repeats its value until it refreshes, so its period is judged by the times at
    which the value changes. Each sample in the driver's buffer is a refresh.
    """

    def __init__(self, *, polled: bool) -> None:
        self._polled = polled
        self._periods_us: deque[int] = deque(maxlen=16)
        self._refreshed_us: int | None = None
        self._last: tuple[int, float] | None = None
        self._anchor: tuple[int, float] | None = None

    def feed(self, trace: Trace) -> list[float]:
        rates = []
        if not trace.continues:
            self._anchor = None
        for reading in zip(trace.times_us, trace.values, strict=True):
            time_us, value = reading
            self._note_refresh(time_us, value)
            if self._anchor is None:
                self._anchor = reading
            elif (elapsed_us := time_us - self._anchor[0]) >= MIN_WINDOW_US:
                window_us = self._window_us()
                if window_us is None:
                    self._anchor = reading
                elif elapsed_us >= window_us:
                    rates.append(abs(value - self._anchor[1]) * 1e6 / elapsed_us)
                    self._anchor = reading
        return [rate for rate in rates if not math.isnan(rate)]

    def _note_refresh(self, time_us: int, value: float) -> None:
        last, self._last = self._last, (time_us, value)
        if last is None:
            return
        if math.isnan(last[1]) or not 0 <= time_us - last[0] <= MAX_REFRESH_US * _JITTER:
            self._anchor = None  # no rate spans unknown time, or readings that far apart
        if math.isnan(value) or (self._polled and value == last[1]):
            return
        before, self._refreshed_us = self._refreshed_us, time_us
        if before is not None and time_us > before:
            self._periods_us.append(time_us - before)

    def _window_us(self) -> float | None:
        """The shortest span to take a rate over, or None while the sensor is slow or unknown."""
        if len(self._periods_us) < 2:
            return None
        # Long periods are refreshes that gave the same value again.
        ordered = sorted(self._periods_us)
        longest = 2 * ordered[len(ordered) // 4] * _JITTER
        single = [period for period in ordered if period <= longest]
        refresh_us = sum(single) / len(single)
        if refresh_us > MAX_REFRESH_US * _JITTER:
            return None
        return max(MIN_WINDOW_US, 0.9 * refresh_us)
