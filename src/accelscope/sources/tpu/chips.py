"""Finds the TPU chips among the PCI devices."""

import re
from pathlib import Path
from typing import NamedTuple

from accelscope.model.tpu_generations import GENERATIONS, Generation

_GOOGLE = 0x1AE0


class Chip(NamedTuple):
    address: str  # on the PCI bus, without the function: a 7x chip has two
    generation: Generation


def find_chips(sysfs: Path) -> list[Chip]:
    """In the order of their /dev/vfio numbers, as tpu-info lists them, else of their addresses."""
    found: dict[str, tuple[int, Chip]] = {}
    for folder in sorted(sysfs.glob("bus/pci/devices/*")):
        if _number(folder / "vendor") != _GOOGLE:
            continue
        device = _number(folder / "device")
        ids = (device, None), (device, _number(folder / "subsystem_device"))
        for generation in GENERATIONS:
            if generation.pci_id in ids and re.fullmatch(r"[0-9a-f:]+\.[0-7]", folder.name):
                group, address = (folder / "iommu_group").resolve().name, folder.stem
                order = int(group) if group.isdecimal() else -1
                found.setdefault(address, (order, Chip(address, generation)))
    return [chip for _, chip in sorted(found.values(), key=lambda each: each[0])]


def _number(path: Path) -> int | None:
    try:
        return int(path.read_bytes(), 16)
    except (OSError, ValueError):
        return None
