"""One GPU's Xid events. Each GPU has its own set, so that a hang holds up no other's events."""

from collections.abc import Callable
from typing import Any

from accelscope.sources.nvml.child.driver import TIMEOUT, Attempt, Driver, DriverError

_XID = 0x8
_MAX_PER_DRAIN = 256  # the rest wait for the next tick


class Events:
    def __init__(self, driver: Driver, handle: Any, report: Callable[[list[int]], None]) -> None:
        self._driver = driver
        self._handle = handle
        self._report = report
        self._set: Any = None
        self._registered = False
        self.drain = Attempt(self._drain)

    def close(self) -> None:
        if self._set is not None:
            self._driver.call_or(None, "nvmlEventSetFree", self._set)
            self._set = None

    def _drain(self) -> None:
        call = self._driver.call
        if self._set is None:
            self._set = call("nvmlEventSetCreate")
        if not self._registered:
            call("nvmlDeviceRegisterEvents", self._handle, _XID, self._set)
            self._registered = True
        codes = []
        try:
            for _ in range(_MAX_PER_DRAIN):
                event = call("nvmlEventSetWait_v2", self._set, 0)
                if event.eventType == _XID:
                    codes.append(event.eventData)
        except DriverError as error:
            if error.code != TIMEOUT:
                raise
        finally:
            if codes:
                self._report(codes)
