"""Temperatures, fans and power meters in hwmon, and thermal zones. Each file is its own probe."""

import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from accelscope.model.metrics import Labels, Metric, Point, gauge
from accelscope.model.readings import HostReading
from accelscope.sources.host.chips import Chip, find_chips, numbered
from accelscope.sources.host.probe import Probe, read_int, read_optional

_SENSOR = ("chip", "sensor")
TEMPERATURE = gauge("host_sensor_temperature_celsius", "An hwmon temperature.", *_SENSOR)
FAN = gauge("host_sensor_fan_rpm", "An hwmon fan's revolutions a minute.", *_SENSOR)
POWER = gauge("host_sensor_power_watts", "An hwmon power meter.", *_SENSOR)
INFO = gauge("host_sensor_info", "What the driver calls a sensor.", *_SENSOR, "driver", "label")
ZONE = gauge("host_thermal_zone_temperature_celsius", "A thermal zone's temperature.", "sensor")

# Reading a drive's temperature sends it a command, which has stalled I/O for seconds on some
# (https://github.com/scylladb/scylladb/issues/21163).
DRIVE_PERIOD_SECONDS = 60.0
_DRIVES = ("nvme", "drivetemp")

_CPU_ZONES = ("x86_pkg_temp", "cpu-thermal", "cpu_thermal")


class Quantity(NamedTuple):
    metric: Metric
    divisor: float
    low: float
    high: float


_QUANTITIES = {
    "temp": Quantity(TEMPERATURE, 1e3, -55, 200),
    "fan": Quantity(FAN, 1, 0, 60_000),
    "power": Quantity(POWER, 1e6, 0, 1e5),
}


class Sensor(NamedTuple):
    path: Path
    quantity: Quantity
    labels: Labels
    is_cpu_package: bool
    info: tuple[Point, ...] = ()
    fault: Path | None = None

    def read(self) -> HostReading:
        if self.fault is not None and read_int(self.fault):
            raise ValueError("the sensor reports a fault")
        value = read_int(self.path) / self.quantity.divisor
        if not self.quantity.low <= value <= self.quantity.high:
            raise ValueError("impossible reading")
        points = (Point(self.quantity.metric, self.labels, value), *self.info)
        return HostReading(points, {"temperature": value} if self.is_cpu_package else {})


def discover(sysfs: Path, period_seconds: float, exclude: tuple[str, ...]) -> Iterator[Probe]:
    def wanted(*names: str) -> bool:
        return not any(fnmatch(name, pattern) for name in names for pattern in exclude)

    for chip in find_chips(sysfs):
        if wanted(chip.name, chip.driver):
            period = max(period_seconds, DRIVE_PERIOD_SECONDS if chip.driver in _DRIVES else 0)
            for sensor in _hwmon_sensors(chip):
                if wanted(name := "/".join(sensor.labels)):
                    yield Probe(f"hwmon/{name}", sensor.read, period, disturbs=True)
    for sensor in _zones(sysfs):
        if wanted(*sensor.labels):
            yield Probe(f"thermal/{sensor.labels[0]}", sensor.read, period_seconds, disturbs=True)


def _hwmon_sensors(chip: Chip) -> Iterator[Sensor]:
    files: dict[str, Path] = {}
    for suffix in ("input", "average"):  # some power meters have only an average
        for folder in chip.folders:
            for path in sorted(folder.glob(f"*_{suffix}")):
                if match := re.fullmatch(r"((?:temp|fan)\d+)_input|(power\d+)_\w+", path.name):
                    files.setdefault(match[1] or match[2], path)
    labels = {name: read_optional(path.with_name(f"{name}_label")) for name, path in files.items()}
    for name, path in files.items():
        label, fault = labels[name], path.with_name(f"{name}_fault")
        yield Sensor(
            path,
            _QUANTITIES[name.rstrip("0123456789")],
            (chip.name, name),
            name.startswith("temp") and _is_cpu_package(chip.driver, label, set(labels.values())),
            (Point(INFO, (chip.name, name, chip.driver, label), 1),) if label else (),
            fault if fault.exists() else None,
        )


def _is_cpu_package(driver: str, label: str, all_labels: set[str]) -> bool:
    if driver == "coretemp":
        return label.startswith(("Package id", "Physical id"))
    # Where AMD gives Tdie, Tctl is that plus an offset for the fans.
    return driver in ("k10temp", "zenpower") and (
        label == "Tdie" or (label in ("Tctl", "") and "Tdie" not in all_labels)
    )


def _zones(sysfs: Path) -> Iterator[Sensor]:
    """Named by type, because a zone's number depends on the order in which drivers load."""
    folders = sorted(sysfs.glob("class/thermal/thermal_zone*"), key=lambda f: (len(f.name), f.name))
    kinds = [read_optional(folder / "type") or folder.name for folder in folders]
    quantity = _QUANTITIES["temp"]._replace(metric=ZONE)
    for folder, kind, name in zip(folders, kinds, numbered(kinds), strict=True):
        yield Sensor(folder / "temp", quantity, (name,), kind.lower() in _CPU_ZONES)
