"""The series of one holder on one device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from accelscope.model.metrics import Labels, Metric, Point
from accelscope.model.workloads import Owner, WorkloadSnapshot
from accelscope.workloads import metrics
from accelscope.workloads.shares import Share


@dataclass(slots=True)
class _Tally:
    """A counter that shows 0 until it has been scraped: `increase()` drops a first value."""

    born_at: float
    value: float = 0.0
    is_shown: bool = False


class Account:
    def __init__(self, device: Labels, owner: Owner) -> None:
        self._owner = owner
        self._labels = device + owner.labels
        self._tallies: dict[Metric, _Tally] = {}
        self.share: Share | None = None
        """None once it no longer holds the device."""
        self.changed_at = -math.inf

    def add(self, metric: Metric, amount: float, now: float) -> None:
        if metric not in self._tallies:
            self._tallies[metric] = _Tally(now)
        self._tallies[metric].value += amount

    def reveal(self, seen_until: float, now: float) -> None:
        for tally in self._tallies.values():
            if not tally.is_shown and tally.born_at < seen_until:
                tally.is_shown, self.changed_at = True, now

    def is_spent(self, seen_until: float) -> bool:
        """Whether it has ended, and each scraper has its last values."""
        is_shown = all(tally.is_shown for tally in self._tallies.values())
        return self.share is None and is_shown and self.changed_at < seen_until

    @property
    def deferred_joules(self) -> float:
        tally = self._tallies.get(metrics.ENERGY)
        return 0.0 if tally is None or tally.is_shown else tally.value

    def points(self) -> Iterator[Point]:
        for metric, tally in self._tallies.items():
            yield Point(metric, self._labels, tally.value if tally.is_shown else 0.0)
        if (share := self.share) is not None:
            yield Point(metrics.ALLOCATION, (*self._labels, share.origin), 1)
            for number in share.gpu_instances:
                yield Point(metrics.MIG_ALLOCATION, (*self._labels, str(number)), 1)
            if share.memory_bytes is not None:
                yield Point(metrics.MEMORY, self._labels, share.memory_bytes)

    def snapshot(self) -> WorkloadSnapshot | None:
        if (share := self.share) is None:
            return None
        energy = self._tallies.get(metrics.ENERGY)
        return WorkloadSnapshot(
            self._owner,
            share.origin,
            tuple(share.gpu_instances),
            share.memory_bytes,
            None if share.busy is None else 100 * share.busy,
            None if energy is None else energy.value,
        )
