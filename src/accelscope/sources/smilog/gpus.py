"""Which GPU a row belongs to."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from accelscope.model.readings import Identity, substitute_uuid

MAX_GPUS = 256

_MAX_TEXT = 128
_NOT_GIVEN = re.compile(r"|\[.*\]|#?n/?a", re.IGNORECASE)
_MAX_PER_PASS = 16  # GPUs in one host
_WITHIN_PASS_US = 250_000  # the longest that nvidia-smi takes for one GPU


@dataclass(eq=False, slots=True)
class LoggedGpu:
    index: int
    ids: dict[str, str]  # the identifying cells that have been seen, by column
    identity: Identity

    @property
    def uuid(self) -> str | None:
        return self.identity.uuid if self.identity.uuid.lower() == self.ids.get("uuid") else None


class TooManyGpusError(Exception):
    pass


class Roster:
    """Tells GPUs apart by whichever of index, uuid and bus id a row has."""

    def __init__(self) -> None:
        self.gpus: list[LoggedGpu] = []

    def find(self, cells: dict[str, str], identifying: list[str]) -> LoggedGpu:
        """Raises ValueError for a row whose identifying cells are unusable."""
        given = {name: cell.strip()[:_MAX_TEXT] for name, cell in cells.items()}
        given = {name: cell for name, cell in given.items() if not _NOT_GIVEN.fullmatch(cell)}
        ids = {name: given[name].lower() for name in identifying if name in given}
        if identifying and not ids:
            raise ValueError("the row does not say which GPU it is of")
        if "index" in ids:
            if not (match := re.fullmatch(r"(\d{1,4})(?:[.,]0*)?", ids["index"])):
                raise ValueError(f"{given['index'][:40]!r} is not a GPU index")
            ids["index"] = str(int(match[1]))
        for gpu in self.gpus:
            shared = ids.keys() & gpu.ids.keys()
            if all(ids[name] == gpu.ids[name] for name in shared) and (shared or ids == gpu.ids):
                gpu.ids.update(ids)
                return gpu
        return self._add(ids, given)

    def _add(self, ids: dict[str, str], given: dict[str, str]) -> LoggedGpu:
        if len(self.gpus) >= MAX_GPUS:
            raise TooManyGpusError(f"a log holds at most {MAX_GPUS} GPUs")
        index = int(ids.get("index", len(self.gpus)))
        bus_id = given.get("pci.bus.id", "").upper()
        uuid = re.sub(r"^gpu-", "GPU-", ids.get("uuid", ""))
        if not uuid or any(gpu.identity.uuid == uuid for gpu in self.gpus):  # anonymized logs
            uuid = substitute_uuid(index, bus_id)
        model, driver = given.get("name", ""), given.get("driver.version", "")
        identity = Identity("gpu", index, uuid, "replay", model, bus_id, driver)
        self.gpus.append(LoggedGpu(index, ids, identity))
        return self.gpus[-1]


def look_interleaved(times_us: NDArray[np.int64], columns: dict[str, NDArray[np.float64]]) -> bool:
    """Whether rows with no identifying column come from several GPUs."""
    if len(times_us) < 2:
        return False
    spacing = np.diff(times_us)
    capacity = columns.get("memory_total_bytes", np.empty(0))
    if len(np.unique(capacity[~np.isnan(capacity)])) > 1 or _come_in_passes(spacing):
        return True
    if np.median(spacing) < _WITHIN_PASS_US and _alternates(columns.get("temperature")):
        return True
    # One GPU repeats a timestamp only if it is polled fast, and then it repeats its power too.
    power = columns.get("power_consumption", np.arange(len(times_us)))
    return bool(np.mean(spacing == 0) > 0.3 and np.mean(power[1:] == power[:-1]) < 0.3)


def _come_in_passes(spacing: NDArray[np.int64]) -> bool:
    """Rows in tight groups of one size: nvidia-smi's loop over the GPUs, then its pause."""
    pause = np.percentile(spacing, 97, method="higher")
    starts = np.flatnonzero(spacing > min(pause / 4, _WITHIN_PASS_US)) + 1
    sizes = np.diff(starts, prepend=0, append=len(spacing) + 1)
    usual = int(np.bincount(sizes).argmax())
    if len(sizes) < 3:  # too few to show a rhythm, so the rows have to be all but simultaneous
        return bool(np.median(spacing) <= 3000 and usual > 1 and (sizes == usual).all())
    return bool(2 <= usual <= _MAX_PER_PASS and np.mean(sizes == usual) >= 0.75)


def _alternates(celsius: NDArray[np.float64] | None) -> bool:
    """No die swings by degrees from row to row, and is back where it was a few rows later."""
    if celsius is None or np.isnan(celsius).any():
        return False
    lags = range(1, min(_MAX_PER_PASS, len(celsius) // 3) + 1)
    swings = [float(np.abs(celsius[lag:] - celsius[:-lag]).mean()) for lag in lags]
    return len(swings) > 1 and swings[0] >= 0.75 and min(swings[1:]) < swings[0] / 4
