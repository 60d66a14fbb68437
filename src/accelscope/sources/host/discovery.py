"""What there is to read on the host. Each kind is listed apart, so a hang costs only that kind."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import psutil

from accelscope.config.schema import Config, Paths
from accelscope.model.readings import HostReading
from accelscope.sources.host import counters, infiniband, pressure, rapl, sensors
from accelscope.sources.host.probe import Probe

Finder = Callable[[], Iterable[Probe]]
"""Runs on a worker thread, again and again, since hardware comes and goes."""


def finders(config: Config) -> dict[str, Finder]:
    sysfs, host = Path(config.path.sysfs), config.host
    return {
        "counters": partial(_counters, config, counters.Cpu()),
        "pressure": partial(pressure.discover, Path(config.path.procfs), config.interval),
        "rapl": _RaplFinder(sysfs),
        "infiniband": partial(infiniband.discover, sysfs, config.interval),
        "hwmon": partial(sensors.discover_hwmon, sysfs, host.sensor_interval, host.exclude_sensors),
        "thermal": partial(
            sensors.discover_zones, sysfs, host.sensor_interval, host.exclude_sensors
        ),
    }


def _counters(config: Config, cpu: counters.Cpu) -> Iterator[Probe]:
    interval = config.interval
    if Path(config.path.procfs) not in (Path(psutil.PROCFS_PATH), Path(Paths().procfs)):
        yield Probe("psutil", _refuse_other_procfs, interval)
        return
    yield Probe("cpu", cpu, interval)
    yield Probe("memory", counters.memory, interval)
    yield Probe("load", counters.load, interval)
    disks = counters.physical_disks(Path(config.path.sysfs))
    yield Probe("disks", partial(counters.disks, disks), interval)
    yield Probe("network", partial(counters.network, config.host.exclude_interfaces), interval)


def _refuse_other_procfs() -> HostReading:
    reason = "psutil's root is process-wide: set psutil.PROCFS_PATH to path.procfs"
    return HostReading(missing={"memory_utilization": reason})


class _RaplFinder:
    """Keeps the domains that it first finds, which hold the energy so far."""

    def __init__(self, sysfs: Path) -> None:
        self._sysfs = sysfs
        self._probes: list[Probe] = []

    def __call__(self) -> list[Probe]:
        if not self._probes and (domains := rapl.find_domains(self._sysfs)):
            self._probes = [Probe("rapl", rapl.Rapl(domains), 0)]  # every tick, for its histogram
        return self._probes
