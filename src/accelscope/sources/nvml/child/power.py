"""Power from the finest source that a GPU has: the buffer, else instant polls, else the average."""

import math
import time
from typing import Any

from accelscope.model.readings import PowerMethod, Trace, longest_hold_seconds
from accelscope.sources.nvml.child.driver import Attempt, Driver
from accelscope.sources.nvml.child.ring import PowerRing
from accelscope.sources.nvml.child.signals import Values

POLL_SECONDS = 0.1

FIELD_POWER_INSTANT = 186
# nvmlDeviceGetPowerUsage is instantaneous up to GA100, and a 1 s average on later chips.
_LAST_INSTANT_CAPABILITY = (8, 0)


class PowerSampler:
    def __init__(self, driver: Driver, handle: Any, capability: tuple[int, int] | None) -> None:
        self._ring = PowerRing(driver, handle)
        self._drain = Attempt(self._ring.drain)
        self._instant = Attempt(lambda: driver.field(handle, FIELD_POWER_INSTANT) / 1000)
        self._usage = Attempt(lambda: driver.call("nvmlDeviceGetPowerUsage", handle) / 1000)
        self._usage_method: PowerMethod = "unspecified"
        if capability is not None:
            is_instant = capability <= _LAST_INSTANT_CAPABILITY
            self._usage_method = "instant" if is_instant else "average"
        self._polled: list[tuple[int, float]] = []
        self._polls_continue = False
        self.method: PowerMethod | None = None
        self.next_poll = math.inf

    def poll(self) -> None:
        """Take one reading, when `next_poll` has come."""
        method, watts = self._read_now()
        if watts is not None:
            if method != self.method:
                self.method, self._polled, self._polls_continue = method, [], False
            self._polled.append((time.monotonic_ns() // 1000, watts))
        # Counted from this reading, so that no two are less than 100 ms apart.
        fast = self.method not in (None, "buffer", "average")
        self.next_poll = time.monotonic() + POLL_SECONDS if fast else math.inf

    def take_trace(self) -> Trace | None:
        """The readings since the last call, by the way that `method` then names."""
        trace = self._drain()
        if trace is not None:
            self.method, self.next_poll, self._polled = "buffer", math.inf, []
            return trace
        if self.method == "buffer":
            self.method = None
        if self.next_poll == math.inf:
            self.poll()
        if not self._polled:
            return None
        times, watts = zip(*self._polled, strict=True)
        trace = Trace(times, watts, longest_hold_seconds(POLL_SECONDS), self._polls_continue)
        self._polled, self._polls_continue = [], True
        return trace

    def read_gauge(self, values: Values, missing: dict[str, str]) -> None:
        method, watts = self._read_now()
        buffered = self._ring.newest_watts if self.method == "buffer" else None
        if buffered is not None and (watts is None or method != "instant"):
            watts = buffered
        if watts is None:
            attempt = self._instant if self._instant.has_worked else self._usage
            missing["power_consumption"] = str(attempt.error)
        else:
            values["power_consumption"] = watts

    def _read_now(self) -> tuple[PowerMethod, float | None]:
        watts = self._instant()
        if self._instant.has_worked:  # a passing failure is no reason to mix in the average
            return "instant", watts
        return self._usage_method, self._usage()
