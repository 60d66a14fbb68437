"""The boundary with pynvml: times each call, and turns NVML's codes into what to do about them."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import pynvml

T = TypeVar("T")

NOT_SUPPORTED = 3
NOT_FOUND = 6
FUNCTION_NOT_FOUND = 13
NO_DATA = 21

_REASONS = {
    1: "the driver was unloaded",
    2: "not known to this driver",
    NOT_SUPPORTED: "not supported by this GPU",
    4: "no permission",
    8: "the GPU lacks external power",
    9: "the NVIDIA kernel driver is not loaded",
    11: "the GPU has an interrupt fault",
    12: "libnvidia-ml.so.1 is missing (a container needs the NVIDIA runtime's utility capability)",
    FUNCTION_NOT_FOUND: "the driver is too old",
    15: "the GPU has fallen off the bus",
    16: "the GPU needs a reset",
    17: "the operating system denies access to the device nodes",
    18: "the NVIDIA library and kernel module differ in version; reload the module or reboot",
    NO_DATA: "the driver gave no value",
    25: "the driver is too old",
    26: "removed from this driver",
    28: "the GPU was not found",
}
_LASTING = {2, NOT_SUPPORTED, 4, FUNCTION_NOT_FOUND, 22, 24, 25, 26, 30}
_GPU_GONE = {8, 11, 15, 16, 28}
_DRIVER_GONE = {1, 9, 12, 18}
_NO_DRIVER = {9, 12}

_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")

_FIRST_RETRY_SECONDS = 0.5  # NOT_SUPPORTED is sometimes transient
_LAST_RETRY_SECONDS = 300.0


class DriverError(Exception):
    def __init__(self, code: int, reason: str = "") -> None:
        super().__init__(reason or _REASONS.get(code, f"the driver failed with NVML error {code}"))
        self.lasting = code in _LASTING
        self.ends_driver = code in _DRIVER_GONE
        self.ends_gpu = self.ends_driver or code in _GPU_GONE
        self.means_no_driver = code in _NO_DRIVER
        self.code = code


class Driver:
    """One thread's way into NVML."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)

    def call(self, name: str, *args: Any) -> Any:
        function = getattr(pynvml, name, None)
        if function is None:
            raise DriverError(FUNCTION_NOT_FOUND, "nvidia-ml-py is too old")
        start = time.perf_counter()
        try:
            result = function(*args)
        except pynvml.NVMLError as error:
            # A slow failure is the latency that matters most; a refusal is no call at all.
            if error.value not in _LASTING:
                self._seconds[name].append(time.perf_counter() - start)
            raise DriverError(error.value) from None
        except UnicodeDecodeError:  # pynvml decodes whatever bytes the driver left in a buffer
            raise DriverError(NOT_SUPPORTED, "the driver gave unreadable text") from None
        self._seconds[name].append(time.perf_counter() - start)
        return result

    def call_or(self, default: Any, name: str, *args: Any) -> Any:
        """For what can be done without."""
        try:
            return self.call(name, *args)
        except DriverError:
            return default

    def call_if_supported(self, name: str, *args: Any) -> Any:
        """None after a refusal that lasts. A failure that may pass is raised."""
        try:
            return self.call(name, *args)
        except DriverError as error:
            if not error.lasting:
                raise
            return None

    def field(self, handle: Any, field_id: int) -> float:
        (record,) = self.call("nvmlDeviceGetFieldValues", handle, [field_id])
        if record.nvmlReturn:
            raise DriverError(record.nvmlReturn)
        value = union_value(record.value, record.valueType)
        if not (value or record.valueType or record.timestamp):  # the driver never filled it in
            raise DriverError(NO_DATA)
        return value

    def take_call_seconds(self) -> dict[str, list[float]]:
        taken, self._seconds = self._seconds, defaultdict(list)
        return dict(taken)


def union_value(value: Any, value_type: int) -> float:
    if not 0 <= value_type < len(_VALUE_MEMBERS):
        raise DriverError(NO_DATA)
    return float(getattr(value, _VALUE_MEMBERS[value_type]))


class Attempt(Generic[T]):
    """One way to read something. After a lasting failure it is tried less and less often."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._delay = _FIRST_RETRY_SECONDS
        self._retry_at = 0.0
        self.error: DriverError | None = None
        self.has_worked = False

    def __call__(self) -> T | None:
        """The reading, or None with the cause in `error`. Raises if the whole GPU is gone."""
        if self._retry_at and time.monotonic() < self._retry_at:
            return None
        try:
            value = self._read()
        except DriverError as error:
            if error.ends_gpu:
                raise
            self.error = error.with_traceback(None)
            if error.lasting:
                self._retry_at = time.monotonic() + self._delay
                self._delay = min(2 * self._delay, _LAST_RETRY_SECONDS)
            return None
        self.error, self._retry_at, self._delay = None, 0.0, _FIRST_RETRY_SECONDS
        self.has_worked = True
        return value

    @property
    def ruled_out(self) -> bool:
        """Whether to turn to another way. Once one has worked, a change would show as a jump."""
        return self.error is not None and self.error.lasting and not self.has_worked
