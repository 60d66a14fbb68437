"""The metrics of an accelerator, whatever source reads it."""

from typing import NamedTuple

from accelscope.model.metrics import Labels, Metric, counter, gauge, histogram

DEVICE = ("kind", "index", "uuid")

INFO = gauge(
    "device_info",
    "What the device is. source is nvml, replay (a played log) or demo (simulated data).",
    *DEVICE,
    "model",
    "pci_bus_id",
    "driver_version",
    "source",
)
UP = gauge("device_up", "1 while the device answers. At 0 its gauges are withheld.", *DEVICE)
ENERGY = counter("device_energy_joules_total", "Energy used since the agent started.", *DEVICE)
REJECTED = counter(
    "device_rejected_readings_total", "Readings left out because they were impossible.", *DEVICE
)
POWER_METHOD = gauge(
    "device_power_sampling_info",
    "What feeds the power histogram. method is buffer, instant, average or unspecified.",
    *DEVICE,
    "method",
)
POWER_SAMPLES = histogram(
    "device_power_samples_watts",
    "power",
    "Power, sampled in the background. Each count is 20 ms, so sum * 0.02 is joules.",
    *DEVICE,
)
POWER_MISSED = counter(
    "device_power_missed_seconds_total",
    "Time between power readings that the power histogram does not cover.",
    *DEVICE,
)
POWER_RAMP = histogram(
    "device_power_ramp_watts_per_second",
    "ramp",
    "Absolute change in power over real elapsed time, between readings at least 100 ms apart.",
    *DEVICE,
)
UTILIZATION_SAMPLES = histogram(
    "device_utilization_samples_ratio",
    "utilization",
    "Share of time with a kernel running, sampled in the background. Each count is 20 ms.",
    *DEVICE,
)
CLOCK = gauge(
    "device_clock_hertz", "Clock rate. clock is graphics, sm, memory or video.", *DEVICE, "clock"
)

MAX_WATTS = 5000.0  # well above any board that is sold or announced


class Signal(NamedTuple):
    """One value that a source can read from a device, and the series that shows it."""

    metric: Metric
    low: float
    high: float
    divisor: float = 1.0  # the signal's units in one of the metric's
    labels: Labels = ()


def _percent(name: str, text: str, high: float = 100) -> Signal:
    return Signal(gauge(name, text, *DEVICE), 0, high, divisor=100)


def _plain(name: str, text: str, low: float, high: float) -> Signal:
    return Signal(gauge(name, text, *DEVICE), low, high)


# The first six are the fields of HardwareUtilizationState, in its units.
SIGNALS: dict[str, Signal] = {
    "gpu_utilization": _percent("device_utilization_ratio", "Share of time with a kernel running."),
    "memory_utilization": _percent("device_memory_used_ratio", "Share of memory capacity in use."),
    "tensor_core_utilization": _percent(
        "device_tensor_utilization_ratio",
        "Share of time with a tensor operation running (GPM, Hopper and newer).",
    ),
    "bandwidth_utilization": _percent(
        "device_memory_bandwidth_utilization_ratio",
        "Memory traffic as a share of the peak (GPM, Hopper and newer).",
    ),
    "temperature": _plain("device_temperature_celsius", "Temperature of the die.", -50, 200),
    "power_consumption": _plain("device_power_watts", "The newest power reading.", 0, MAX_WATTS),
    "memory_used_bytes": _plain(
        "device_memory_used_bytes", "Memory in use, as nvidia-smi shows it.", 0, 2**48
    ),
    "memory_total_bytes": _plain("device_memory_total_bytes", "Memory capacity.", 1, 2**48),
    "memory_busy_percent": _percent(
        "device_memory_busy_ratio",
        "Share of time in which memory was read or written (nvidia-smi's utilization.memory).",
    ),
    "memory_temperature_celsius": _plain(
        "device_memory_temperature_celsius", "Temperature of the HBM.", 1, 200
    ),
    "power_limit_watts": _plain(
        "device_power_limit_watts", "The power limit being enforced.", 1, MAX_WATTS
    ),
    "fan_percent": _percent(
        "device_fan_speed_ratio",
        "Intended fan speed, as a share of the rated maximum. It can pass 1.",
        high=200,
    ),
    **{
        f"{clock}_clock_hertz": Signal(CLOCK, 0, 5e10, labels=(clock,))
        for clock in ("graphics", "sm", "memory", "video")
    },
}
