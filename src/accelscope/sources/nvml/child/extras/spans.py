"""The extras that take more than one reading."""

import time
from collections import Counter, deque
from typing import Any

from accelscope.sources.nvml.child.driver import NO_DATA, Driver, DriverError
from accelscope.sources.nvml.child.fields import FieldBatch
from accelscope.sources.nvml.child.signals import Values


class Rate:
    """How fast a sum of fields has risen since the previous call."""

    def __init__(self, driver: Driver, handle: Any, requests: list[tuple[int, int]]) -> None:
        self._batch = FieldBatch(driver, handle, requests)
        self._before: tuple[float, float] | None = None

    def __call__(self) -> float | DriverError:
        before, self._before = self._before, None
        total = 0.0
        for answer in self._batch():
            if isinstance(answer, DriverError):
                return answer
            total += answer
        now = time.monotonic()
        self._before = total, now
        if before is None or total < before[0]:  # a link was reset, or has dropped out
            return DriverError(NO_DATA)
        return (total - before[0]) / (now - before[1])


class BitCounts:
    """For each bit, how many of a window's masks had it set."""

    def __init__(self, name: str, window_seconds: float) -> None:
        self._name = name
        self._window_seconds = window_seconds
        self._masks: deque[tuple[float, int]] = deque()
        self._counts: Counter[int] = Counter()

    def add(self, mask: int, now: float) -> Values:
        """The counts by `name/bit`, and under `name` the number of masks."""
        self._masks.append((now, mask))
        self._counts.update(_bits(mask))
        while self._masks[0][0] < now - self._window_seconds:
            self._counts.subtract(_bits(self._masks.popleft()[1]))
        parts = {f"{self._name}/{bit}": count for bit, count in self._counts.items() if count}
        return {self._name: len(self._masks), **parts}


def _bits(mask: int) -> list[int]:
    return [bit for bit in range(mask.bit_length()) if mask >> bit & 1]
