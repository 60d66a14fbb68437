"""Which NVML call gives which extra. Numbers are from nvml.h."""

from collections.abc import Callable
from typing import Any

from accelscope.sources.nvml.child.driver import NOT_SUPPORTED, Driver, DriverError, checked
from accelscope.sources.nvml.child.power import FIELD_POWER_INSTANT
from accelscope.sources.nvml.child.signals import MEMORY_V2, Table, Values, Way
from accelscope.sources.nvml.child.throttle import REASON_CALLS

_VGPU_FEATURE = 1
_BRANDS = (  # by nvmlBrandType_t, as DCGM spells them
    *("Unknown", "Quadro", "Tesla", "NVS", "Grid", "GeForce", "Titan"),
    *("NVIDIA Virtual Applications", "NVIDIA Virtual PC", "NVIDIA Virtual Compute Server"),
    *("NVIDIA RTX Virtual Workstation", "NVIDIA vGaming", "Quadro RTX", "NVIDIA RTX", "NVIDIA"),
    *("GeForce RTX", "Titan RTX"),
)


def _number(name: str, *calls: str, of: tuple[int, ...] = (), over: float = 1) -> Table:
    def way(call: str) -> Way:
        return lambda driver, handle: {name: checked(driver.call(call, handle, *of)) / over}

    return {(name,): tuple(map(way, calls))}


def _instant_power(driver: Driver, handle: Any) -> Values:
    return {"power_instant_watts": driver.field(handle, FIELD_POWER_INSTANT) / 1000}


def _memory(driver: Driver, handle: Any) -> Values:
    memory = driver.call("nvmlDeviceGetMemoryInfo", handle, MEMORY_V2)
    values = {"memory_free_bytes": memory.free, "memory_reserved_bytes": memory.reserved}
    if (usable := memory.total - memory.reserved) > 0:
        values["usable_memory_percent"] = 100 * memory.used / usable
    return values


def _old_memory(driver: Driver, handle: Any) -> Values:
    return {"memory_free_bytes": driver.call("nvmlDeviceGetMemoryInfo", handle, None).free}


def _licence(driver: Driver, handle: Any) -> Values:
    found = driver.call("nvmlDeviceGetGridLicensableFeatures", handle)
    if not found.isGridLicenseSupported:
        return {"vgpu_licensed": 0}
    for feature in found.gridLicensableFeatures[: found.licensableFeaturesCount]:
        if feature.featureCode == _VGPU_FEATURE:
            return {"vgpu_licensed": float(feature.featureState > 0)}
    raise DriverError(NOT_SUPPORTED)


def _brand(driver: Driver, handle: Any) -> str:
    number = driver.call("nvmlDeviceGetBrand", handle)
    return _BRANDS[number if 0 <= number < len(_BRANDS) else 0]


def _text(call: str, *args: int) -> Callable[[Driver, Any], str]:
    return lambda driver, handle: driver.call(call, handle, *args)


MEMORY: Table = {
    ("memory_free_bytes", "memory_reserved_bytes", "usable_memory_percent"): (_memory, _old_memory)
}
EVERY_INTERVAL: Table = {
    **MEMORY,
    **_number("power_usage_watts", "nvmlDeviceGetPowerUsage", over=1000),
    ("power_instant_watts",): (_instant_power,),
    **_number("clock_event_mask", *REASON_CALLS),
    **_number("performance_state", "nvmlDeviceGetPerformanceState"),
}
EVERY_SLOW_INTERVAL: Table = {
    **_number("requested_limit_watts", "nvmlDeviceGetPowerManagementLimit", over=1000),
    **_number("max_sm_mhz", "nvmlDeviceGetMaxClockInfo", of=(1,)),
    **_number("max_memory_mhz", "nvmlDeviceGetMaxClockInfo", of=(2,)),
    **_number("shutdown_celsius", "nvmlDeviceGetTemperatureThreshold", of=(0,)),
    **_number("slowdown_celsius", "nvmlDeviceGetTemperatureThreshold", of=(1,)),
    ("vgpu_licensed",): (_licence,),
}
FIELDS = {
    "nvlink_flit_crc_total": 38,
    "nvlink_data_crc_total": 45,
    "nvlink_replay_total": 52,
    "nvlink_recovery_total": 59,
    "power_violation_ns": 74,
    "thermal_violation_ns": 75,
    "sync_boost_violation_ns": 76,
    "board_limit_violation_ns": 77,
    "low_use_violation_ns": 78,
    "reliability_violation_ns": 79,
}

_TX, _RX, _ALL_LINKS = 138, 139, 2**32 - 1
RATES = {  # of the sum of these fields
    "nvlink_kib_per_second": [(_TX, _ALL_LINKS), (_RX, _ALL_LINKS)],
    "nvlink_transmit_kib_per_second": [(_TX, _ALL_LINKS)],
    "nvlink_receive_kib_per_second": [(_RX, _ALL_LINKS)],
    "first_nvlink_kib_per_second": [(_TX, 0), (_RX, 0)],
}

GPM_ACTIVITY = {
    "engine_percent": 1,
    "integer_percent": 4,
    "dfma_percent": 6,
    "hmma_percent": 7,
    "imma_percent": 9,
    "fp64_percent": 11,
    "fp32_percent": 12,
    "fp16_percent": 13,
}
GPM_TRAFFIC = {
    "pcie_transmit_mib_per_second": 20,
    "pcie_receive_mib_per_second": 21,
    "nvlink_receive_mib_per_second": 60,
    "nvlink_transmit_mib_per_second": 61,
}

TEXTS: dict[str, Callable[[Driver, Any], str]] = {
    "nvml_version": lambda driver, handle: driver.call("nvmlSystemGetNVMLVersion"),
    "brand": _brand,
    "serial": _text("nvmlDeviceGetSerial"),
    "oem_inforom": _text("nvmlDeviceGetInforomVersion", 0),
    "ecc_inforom": _text("nvmlDeviceGetInforomVersion", 1),
    "power_inforom": _text("nvmlDeviceGetInforomVersion", 2),
    "inforom_image": _text("nvmlDeviceGetInforomImageVersion"),
    "vbios": _text("nvmlDeviceGetVbiosVersion"),
}
