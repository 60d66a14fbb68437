"""Names for hwmon chips that are unique, and the same after a reboot.

The number in `hwmon3`, `nvme0` or `i2c-5` depends on the order in which drivers were probed. So a
chip behind PCI is named by its driver and PCI address, and any other as node_exporter names it.
"""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from accelscope.sources.host.probe import read_optional

_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_I2C_CLIENT = re.compile(r"\d+-([0-9a-f]{4})")


class Chip(NamedTuple):
    name: str
    driver: str
    folders: tuple[Path, ...]  # older drivers keep their files in the parent device


def find_chips(sysfs: Path) -> list[Chip]:
    # In the order of the hardware's paths, which decides between chips that nothing else does.
    folders = sorted(sysfs.glob("class/hwmon/hwmon*"), key=lambda each: _natural(each.resolve()))
    drivers = [read_optional(f / "name") or read_optional(f / "device/name") for f in folders]
    choices = [_choices(folder, driver) for folder, driver in zip(folders, drivers, strict=True)]
    names = [first for first, _ in choices]
    taken = Counter(names)
    names = [full if taken[first] > 1 else first for first, full in choices]
    return [
        Chip(name, driver, (folder, folder / "device"))
        for name, driver, folder in zip(numbered(names), drivers, folders, strict=True)
    ]


def numbered(names: list[str]) -> list[str]:
    """The names, with a number added to each repeat."""
    unique: dict[str, None] = {}
    for name in names:
        candidate, number = name, 0
        while candidate in unique or (number and candidate in names):
            number += 1
            candidate = f"{name}_{number}"
        unique[candidate] = None
    return list(unique)


def _choices(folder: Path, driver: str) -> tuple[str, str]:
    """A short name, and a longer one for when another chip has the same short one."""
    if not (folder / "device").exists():
        return (_clean(driver or folder.name),) * 2
    device = (folder / "device").resolve()
    address = next(filter(_PCI_ADDRESS.fullmatch, reversed(device.parts)), None)
    client = _I2C_CLIENT.fullmatch(device.name)
    if address is None and client is None:
        short = f"{device.parent.name}_{device.name}"
        return _clean(short), _clean(f"{short}_{driver}")
    return (_clean("_".join(filter(None, (driver, address, client and client[1])))),) * 2


def _clean(name: str) -> str:
    return re.sub(r"[^a-z0-9:]", "_", name.lower()).strip("_")


def _natural(path: Path) -> list[str]:
    return [part.zfill(12) for part in re.split(r"(\d+)", str(path))]
