"""Which NVML call gives which signal, in the units of `device_metrics.SIGNALS`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from accelscope.model.readings import memory_signals
from accelscope.sources.nvml.child.driver import NOT_SUPPORTED, Attempt, Driver, DriverError

Values = dict[str, float]
Way = Callable[[Driver, Any], Values]

# Numbers from nvml.h. The installed pynvml may be older or newer than the driver.
_MEMORY_V2 = 0x02000028
_FIELD_MEMORY_TEMPERATURE = 82
_DIE_SENSOR = 0
_CLOCKS = ("graphics", "sm", "memory", "video")


def _scalar(signal: str, call: str, *args: int, times: float = 1, over: float = 1) -> Way:
    return lambda driver, handle: {signal: driver.call(call, handle, *args) * times / over}


def _utilization(driver: Driver, handle: Any) -> Values:
    rates = driver.call("nvmlDeviceGetUtilizationRates", handle)
    return {"gpu_utilization": rates.gpu, "memory_busy_percent": rates.memory}


def _memory(version: int | None) -> Way:
    def read(driver: Driver, handle: Any) -> Values:
        memory = driver.call("nvmlDeviceGetMemoryInfo", handle, version)
        return memory_signals(memory.used, memory.total)

    return read


def _memory_temperature(driver: Driver, handle: Any) -> Values:
    celsius = driver.field(handle, _FIELD_MEMORY_TEMPERATURE)
    if celsius == 0:  # what a card with no such sensor can answer
        raise DriverError(NOT_SUPPORTED)
    return {"memory_temperature_celsius": celsius}


# The key is the signal that is given a reason when all ways fail. A later way is for a driver
# that lacks an earlier one.
EVERY_TICK: dict[str, tuple[Way, ...]] = {"gpu_utilization": (_utilization,)}
EVERY_INTERVAL: dict[str, tuple[Way, ...]] = {
    "memory_utilization": (_memory(_MEMORY_V2), _memory(None)),
    "temperature": (
        _scalar("temperature", "nvmlDeviceGetTemperatureV", _DIE_SENSOR),
        _scalar("temperature", "nvmlDeviceGetTemperature", _DIE_SENSOR),
    ),
    "memory_temperature_celsius": (_memory_temperature,),
    "power_limit_watts": (
        _scalar("power_limit_watts", "nvmlDeviceGetEnforcedPowerLimit", over=1000),
        _scalar("power_limit_watts", "nvmlDeviceGetPowerManagementLimit", over=1000),
    ),
    "fan_percent": (_scalar("fan_percent", "nvmlDeviceGetFanSpeed"),),
    **{
        signal: (_scalar(signal, "nvmlDeviceGetClockInfo", number, times=1e6),)
        for number, signal in enumerate(f"{clock}_clock_hertz" for clock in _CLOCKS)
    },
}


class SignalReader:
    """Reads one of the tables above from one GPU. A failure costs only its own signals."""

    def __init__(self, table: dict[str, tuple[Way, ...]], driver: Driver, handle: Any) -> None:
        self._attempts = {
            signal: [Attempt(partial(way, driver, handle)) for way in ways]
            for signal, ways in table.items()
        }

    def read(self, values: Values, missing: dict[str, str]) -> None:
        for signal, attempts in self._attempts.items():
            for attempt in attempts:
                found = attempt()
                if not attempt.ruled_out:
                    break
            if found is None:
                missing[signal] = str(attempt.error)
            else:
                values.update(found)
