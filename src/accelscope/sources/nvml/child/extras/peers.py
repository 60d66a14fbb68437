"""Whether a GPU reaches each other one over NVLink."""

import threading
import time
from typing import Any

from accelscope.model import reasons
from accelscope.sources.nvml.child.driver import Driver, DriverError
from accelscope.sources.nvml.child.signals import Values
from accelscope.sources.nvml.messages import Orders

NAME = "peer_status"

_OVER_NVLINK = 2
_PATIENCE_SECONDS = 0.1


class Peers:
    """Asks on a thread of its own: the call enters the peer too, which may hang."""

    def __init__(self, handle: Any, index: int, orders: Orders) -> None:
        self._handle = handle
        self._skipped = {index, *orders.quarantined}
        self._selection = orders.selection
        # While the GPUs take turns, a crash in a peer would be blamed on the wrong one.
        self._not_before = time.monotonic() + orders.take_turns_seconds
        self._thread: threading.Thread | None = None
        self._found: Values = {}
        self._failure = reasons.NO_VALUE.text

    def read(self, values: Values, missing: dict[str, str]) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._found, self._failure = {}, reasons.STALE.text
        elif time.monotonic() >= self._not_before:
            self._thread = threading.Thread(target=self._ask, daemon=True)
            self._thread.start()
            self._thread.join(_PATIENCE_SECONDS)
        values.update(found := self._found)
        if not found:
            missing[NAME] = self._failure

    def _ask(self) -> None:
        driver, found, failure = Driver(), {}, reasons.UNSUPPORTED.text
        for index in range(driver.call_or(0, "nvmlDeviceGetCount")):
            if index not in self._skipped and not self._selection.rules_out(index):
                try:
                    peer = driver.call("nvmlDeviceGetHandleByIndex", index)
                    status = driver.call("nvmlDeviceGetP2PStatus", self._handle, peer, _OVER_NVLINK)
                except DriverError as error:
                    failure = str(error)
                else:
                    found[f"{NAME}/{index}"] = status
        self._failure, self._found = failure, found
