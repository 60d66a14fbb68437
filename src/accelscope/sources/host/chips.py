"""Names for hwmon chips that are unique, and the same after a reboot.

The number in `hwmon3`, `nvme0` or `i2c-5` depends on the order in which drivers were probed. So a
chip is named by its driver and its address, and one with no address as node_exporter names it.
"""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from accelscope.sources.host.names import hardware_order, numbered
from accelscope.sources.host.probe import read_name

_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_I2C_CLIENT = re.compile(r"\d+-([0-9a-f]{4})")
_NUMBERED_AT_BOOT = re.compile(r"(thermal_zone|nvme)\d+")


class Chip(NamedTuple):
    name: str
    driver: str
    folders: tuple[Path, ...]  # older drivers keep their files in the parent device


def find_chips(sysfs: Path) -> list[Chip]:
    folders = sorted(sysfs.glob("class/hwmon/hwmon*"), key=hardware_order)
    drivers = [read_name(f / "name") or read_name(f / "device/name") for f in folders]
    choices = [_choices(folder, driver) for folder, driver in zip(folders, drivers, strict=True)]
    names = [first for first, _ in choices]
    taken = Counter(names)
    names = [full if taken[first] > 1 else first for first, full in choices]
    return [
        Chip(name, driver, (folder, folder / "device"))
        for name, driver, folder in zip(numbered(names), drivers, folders, strict=True)
    ]


def _choices(folder: Path, driver: str) -> tuple[str, str]:
    """A short name, and a longer one for when another chip has the same short one."""
    plain = _clean(driver) or _clean(folder.name)
    if not (folder / "device").exists():
        return plain, plain
    device = (folder / "device").resolve()
    # SATA and SAS drives share their controller's address, and come and go behind it.
    if driver == "drivetemp" and (wwid := read_name(device / "wwid")):
        return (_clean("_".join((driver, *wwid.split()))),) * 2
    address = next(filter(_PCI_ADDRESS.fullmatch, reversed(device.parts)), None)
    client = _I2C_CLIENT.fullmatch(device.name)
    if address or client:
        return (_clean("_".join(filter(None, (driver, address, client and client[1])))),) * 2
    if _NUMBERED_AT_BOOT.fullmatch(device.name):
        return plain, plain
    short = f"{device.parent.name}_{device.name}"
    return _clean(short), _clean(f"{short}_{driver}")


def _clean(name: str) -> str:
    return re.sub(r"[^a-z0-9:]", "_", name.lower()).strip("_")
