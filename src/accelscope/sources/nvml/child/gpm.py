"""GPU performance monitoring (Hopper and newer): means over the time between two samples."""

import math
import time
from typing import Any

import pynvml

from accelscope.sources.nvml.child.driver import (
    NO_DATA,
    NOT_SUPPORTED,
    Attempt,
    Driver,
    DriverError,
)
from accelscope.sources.nvml.child.signals import Values

MIN_SPACING_SECONDS = 0.12  # nvml.h asks for more than 100 ms between samples

_METRIC_IDS = {"tensor_core_utilization": 5, "bandwidth_utilization": 10}
_UNTOUCHED = 999


class Gpm:
    def __init__(self, driver: Driver, handle: Any) -> None:
        self._driver = driver
        self._handle = handle
        self._buffers: list[Any] = []
        self._request: Any = None
        self._sampled_at: float | None = None
        self._values: Values = {}
        self._missing = dict.fromkeys(_METRIC_IDS, "waiting for a second GPM sample")
        self._sample = Attempt(self._take_sample)

    def prime(self) -> bool:
        """Take the first sample. True if a read after `MIN_SPACING_SECONDS` will have values."""
        self.read({}, {})
        return self._sampled_at is not None

    def read(self, values: Values, missing: dict[str, str]) -> None:
        if self._sampled_at is None or time.monotonic() - self._sampled_at >= MIN_SPACING_SECONDS:
            self._sample()
            if self._sample.error is not None:
                self._sampled_at = None  # start a new pair
                self._values = {}
                self._missing = dict.fromkeys(_METRIC_IDS, str(self._sample.error))
        values.update(self._values)
        missing.update(self._missing)

    def close(self) -> None:
        while self._buffers:
            self._driver.call_or(None, "nvmlGpmSampleFree", self._buffers.pop())

    def _take_sample(self) -> None:
        call = self._driver.call
        if len(self._buffers) < 2:
            if not call("nvmlGpmQueryDeviceSupport", self._handle).isSupportedDevice:
                raise DriverError(NOT_SUPPORTED, "needs GPM, which Hopper and newer GPUs have")
            while len(self._buffers) < 2:
                self._buffers.append(call("nvmlGpmSampleAlloc"))
            self._request = pynvml.c_nvmlGpmMetricsGet_t()  # 19 kB, so it is reused
        self._buffers.reverse()
        call("nvmlGpmSampleGet", self._handle, self._buffers[1])
        has_pair, self._sampled_at = self._sampled_at is not None, time.monotonic()
        if has_pair:
            self._compute()

    def _compute(self) -> None:
        request, slots = self._request, self._request.metrics
        request.version, request.numMetrics = 1, len(_METRIC_IDS)
        request.sample1, request.sample2 = self._buffers
        for i, metric_id in enumerate(_METRIC_IDS.values()):
            slots[i].metricId, slots[i].nvmlReturn = metric_id, _UNTOUCHED
        self._driver.call("nvmlGpmMetricsGet", request)
        self._values, self._missing = {}, {}
        for i, signal in enumerate(_METRIC_IDS):
            code, value = slots[i].nvmlReturn, slots[i].value
            if code or math.isnan(value):
                self._missing[signal] = str(DriverError(code or NO_DATA))
            else:
                self._values[signal] = value
