"""Made-up sysfs and procfs trees, laid out as the kernel's are."""

import os
from contextlib import contextmanager

from accelscope import Agent
from tests.support.scrape import Scrape
from tests.support.waiting import wait_for

TEMPERATURE = "host_sensor_temperature_celsius"
ZONE = "host_thermal_zone_temperature_celsius"
FAST = {"interval": "100ms", "host.sensor_interval": "100ms", "nvml.enabled": False}
FAST_ENVIRONMENT = {
    f"ACCELSCOPE_{key.upper().replace('.', '_')}": str(value) for key, value in FAST.items()
}
RAPL_RANGE_UJ = 262_143_328_850


def put(path, content):
    """Replace a file in one step, as a read of sysfs never sees half a value."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".draft")
    draft.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
    draft.replace(path)


def values(scrape, name):
    """Each series' value, by its label values in the order of the labels' names."""
    series = [
        ("/".join(value for _, value in sorted(sample.labels.items())), sample.value)
        for sample in scrape.all(name)
    ]
    assert len(dict(series)) == len(series), series
    return dict(series)


def scrape_when(agent, condition):
    return wait_for(lambda: condition(scrape := Scrape.of_agent(agent)) and scrape)


class Tree:
    def __init__(self, root):
        self.root = root
        self._pipes = {}
        root.mkdir()

    def folder(self, path, **files):
        folder = self.root / path
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            put(folder / name, content)
        return folder

    def hwmon(self, number, driver, device=None, **files):
        path = f"devices/{device or 'virtual'}/hwmon/hwmon{number}"
        folder = self.folder(path, name=driver, **files)
        return self._register("hwmon", folder, device)

    def zone(self, number, kind, millidegrees, device=None):
        path = f"devices/virtual/thermal/thermal_zone{number}"
        return self._register("thermal", self.folder(path, type=kind, temp=millidegrees), device)

    def rapl(self, zone, name, microjoules=0):
        files = {"name": name, "energy_uj": microjoules, "max_energy_range_uj": RAPL_RANGE_UJ}
        return self.folder(f"class/powercap/{zone}", **files) / "energy_uj"

    def hang(self, path):
        """Put a pipe in a file's place, so that a read of it blocks."""
        draft = path.with_name(".pipe")
        os.mkfifo(draft)
        self._pipes[path] = os.open(draft, os.O_RDWR)
        draft.replace(path)

    def release(self, path, content):
        """End the read that hangs, and put a plain file back."""
        put(path, content)
        os.close(self._pipes.pop(path))

    def release_all(self):
        for path in list(self._pipes):
            self.release(path, 0)

    @contextmanager
    def agent(self, **settings):
        with Agent({**FAST, "path.sysfs": self.root, **settings}) as agent:
            yield agent

    def _register(self, kind, folder, device):
        (self.folder(f"class/{kind}") / folder.name).symlink_to(folder)
        if device:
            (folder / "device").symlink_to(self.folder(f"devices/{device}"))
        return folder
