"""Tells apart things that the kernel calls the same."""

import os
import re
from pathlib import Path


def numbered(names: list[str]) -> list[str]:
    """The names, with a number added to each repeat."""
    given = set(names)
    unique: dict[str, None] = {}
    for name in names:
        candidate, number = name, 0
        while candidate in unique or (number and candidate in given):
            number += 1
            candidate = f"{name}_{number}"
        unique[candidate] = None
    return list(unique)


def hardware_order(folder: Path) -> list[str]:
    """A sort key: the path of the folder's device, and only then the folder's own number."""
    path = f"{os.path.realpath(folder / 'device')}/{folder.name}"
    return [part.zfill(12) for part in re.split(r"(\d+)", path)]
