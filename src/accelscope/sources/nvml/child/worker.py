"""One GPU's thread: opens the GPU, polls it, and opens it again if it is lost."""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

from accelscope.model.readings import (
    TICK_SECONDS,
    DeviceReading,
    Gauges,
    Identity,
    Trace,
    longest_hold_seconds,
    substitute_uuid,
)
from accelscope.sources.nvml.child import gpm, signals
from accelscope.sources.nvml.child.driver import Attempt, Driver, DriverError
from accelscope.sources.nvml.child.power import PowerSampler
from accelscope.sources.nvml.messages import Excluded, Message, Orders, Polled, Unreachable
from accelscope.sources.schedule import Schedule

_REOPEN_SECONDS = 2.0


class Gpu:
    """One open GPU."""

    def __init__(self, driver: Driver, handle: Any, identity: Identity) -> None:
        self._driver = driver
        self._identity = identity
        self._every_tick = signals.SignalReader(signals.EVERY_TICK, driver, handle)
        self._every_interval = signals.SignalReader(signals.EVERY_INTERVAL, driver, handle)
        self._energy = Attempt(
            lambda: driver.call("nvmlDeviceGetTotalEnergyConsumption", handle) / 1000
        )
        self.power = PowerSampler(driver, handle)
        self.gpm = gpm.Gpm(driver, handle)

    def poll(self, gauges_due: bool) -> Polled:
        start = time.perf_counter()
        values: signals.Values = {}
        missing: dict[str, str] = {}
        # Read side by side, so that the histogram and the counter cover the same time.
        power, energy = self.power.take_trace(), self._energy()
        self._every_tick.read(values, missing)
        utilization = None
        if "gpu_utilization" in values:
            now_us, hold = time.monotonic_ns() // 1000, longest_hold_seconds(TICK_SECONDS)
            utilization = Trace([now_us], [values["gpu_utilization"]], hold)
        if gauges_due:
            self._every_interval.read(values, missing)
            self.gpm.read(values, missing)
            self.power.read_gauge(values, missing)
        reading = DeviceReading(
            self._identity,
            Gauges(values, missing) if gauges_due else None,
            power=power,
            power_method=self.power.method,
            utilization_percent=utilization,
        )
        seconds = time.perf_counter() - start
        return Polled(reading, energy, seconds, self._driver.take_call_seconds())


class Worker:
    def __init__(
        self,
        index: int,
        driver_version: str,
        orders: Orders,
        send: Callable[[Message], None],
        stopping: threading.Event,
    ) -> None:
        self._index = index
        self._driver_version = driver_version
        self._orders = orders
        self._send = send
        self._stopping = stopping
        self._driver = Driver()

    def run(self) -> None:
        if self._orders.selection.rules_out(self._index):
            self._send(Excluded(self._index, ""))
            return
        identity = None
        while not self._stopping.is_set():
            try:
                handle = self._driver.call("nvmlDeviceGetHandleByIndex", self._index)
                identity = self._identify(handle)
                if not self._orders.selection.allows(self._index, identity.uuid):
                    self._send(Excluded(self._index, identity.uuid))
                    return
                self._follow(Gpu(self._driver, handle, identity))
            except DriverError as error:
                if error.ends_driver:
                    raise
                self._driver.take_call_seconds()
                self._send(Unreachable(self._index, identity, str(error)))
                self._stopping.wait(_REOPEN_SECONDS)

    def _identify(self, handle: Any) -> Identity:
        # A passing failure of what the UUID is made from must not give the GPU a second identity.
        uuid = self._driver.call_if_supported("nvmlDeviceGetUUID", handle)
        bus_id = ""
        try:
            if pci := self._driver.call_if_supported("nvmlDeviceGetPciInfo", handle):
                bus_id = pci.busId
        except UnicodeDecodeError:  # pynvml decodes a struct's text when it is read
            pass
        except DriverError:
            if not uuid:
                raise
        return Identity(
            "gpu",
            self._index,
            uuid or substitute_uuid(self._index, bus_id),
            "nvml",
            self._driver.call_or("", "nvmlDeviceGetName", handle),
            bus_id,
            self._driver_version,
        )

    def _follow(self, gpu: Gpu) -> None:
        with closing(gpu.gpm):
            if gpu.gpm.prime():
                self._stopping.wait(gpm.MIN_SPACING_SECONDS)
            self._driver.take_call_seconds()  # calls made once would each add a histogram
            schedule = Schedule(self._orders.interval_seconds)
            while not self._stopping.is_set():
                now = time.monotonic()
                if now >= gpu.power.next_poll:
                    gpu.power.poll()
                if now >= schedule.next_tick:
                    self._send(gpu.poll(schedule.take(now)))
                self._stopping.wait(min(schedule.next_tick, gpu.power.next_poll) - time.monotonic())
