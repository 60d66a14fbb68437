"""One device's accounts. With the remainder, they add up to its energy."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from accelscope.model import reasons
from accelscope.model.metrics import Labels, Point
from accelscope.model.readings import SILENCE_SECONDS, DeviceReading, Identity, MigInstance
from accelscope.model.workloads import (
    NO_ONE,
    Allocation,
    Owner,
    ProcessSnapshot,
    Usage,
    WorkloadSnapshot,
    by_index,
    by_minor,
)
from accelscope.workloads import metrics, shares
from accelscope.workloads.account import Account

Allocations = Mapping[str, Sequence[Allocation]]
"""By `Allocation.device`."""


class Book:
    def __init__(self, identity: Identity, has_room: Callable[[], bool]) -> None:
        self._identity = identity
        self._labels = (identity.kind, str(identity.index), identity.uuid)
        self._has_room = has_room
        self._usage = Usage()
        self._instances: Sequence[MigInstance] = ()
        self._parts: list[shares.Part] = []
        self._read_at = self._metered_at = -math.inf
        self._unattributed_joules: float | None = None
        self._lacks_use = False
        self.accounts: dict[Owner, Account] = {}
        self.refused = 0

    def put(
        self, reading: DeviceReading, joules: float | None, allocations: Allocations, now: float
    ) -> None:
        """`joules` is what the device's own counter has just risen by."""
        assert reading.usage is not None
        if reading.identity.minor != self._identity.minor:
            self._identity = replace(self._identity, minor=reading.identity.minor)
        self._usage = reading.usage
        if reading.gauges is not None:
            self._instances = reading.instances
        trace = reading.utilization_percent
        if self._usage.is_sliced:
            self._parts = shares.sliced(self._instances)
        else:
            self._parts = shares.whole(trace.values[-1] if trace and trace.values else None)
        self.divide(allocations, now)
        # Nothing says who used the device during a pause or a hang.
        self._charge_time(now - self._read_at if now - self._read_at <= SILENCE_SECONDS else 0, now)
        self._read_at = now
        if joules is not None:
            self._charge_energy(joules, now - self._metered_at <= SILENCE_SECONDS, now)
            self._metered_at = now

    def lose_sight(self, allocations: Allocations, now: float) -> None:
        """The device is down. Those that it was given to still hold it."""
        self._usage = Usage(is_complete=False, is_sliced=self._usage.is_sliced)
        self._parts = [part._replace(busy_percent=None) for part in self._parts]
        self.divide(allocations, now)

    def divide(self, allocations: Allocations, now: float) -> None:
        """Work out who holds the device now, and with what share."""
        found, self._lacks_use = shares.divide(self._parts, self._usage, self._own(allocations))
        for owner, account in self.accounts.items():
            account.share = found.pop(owner, None)
            if account.share is not None:
                account.changed_at = now
        self.refused = 0
        for owner, share in found.items():
            if self.refused or not self._has_room():
                self.refused += 1
            else:
                account = self.accounts[owner] = Account(self._labels, owner)
                account.share, account.changed_at = share, now

    def close(self, owner: Owner) -> None:
        """What no scraper ever saw as the workload's goes to the remainder."""
        if joules := self.accounts.pop(owner).deferred_joules:
            self._unattributed_joules = (self._unattributed_joules or 0.0) + joules

    @property
    def processes(self) -> Sequence[ProcessSnapshot]:
        return self._usage.processes

    def gaps(self) -> list[str]:
        return [*self._usage.gaps, *[reasons.NO_PROCESS_USE.text] * self._lacks_use]

    def snapshot(self) -> tuple[WorkloadSnapshot, ...]:
        return tuple(filter(None, (self.accounts[o].snapshot() for o in sorted(self.accounts))))

    def points(self) -> Iterator[Point]:
        if self._unattributed_joules is not None:
            yield Point(metrics.UNATTRIBUTED, self._labels, self._unattributed_joules)
            deferred = sum(account.deferred_joules for account in self.accounts.values())
            yield Point(metrics.DEFERRED, self._labels, deferred)
        for account in self.accounts.values():
            yield from account.points()

    def process_points(self, process: ProcessSnapshot) -> Iterator[Point]:
        labels: Labels = (*self._labels, *(process.owner or NO_ONE).labels)
        labels += str(process.pid), process.name
        if process.memory_bytes is not None:
            yield Point(metrics.PROCESS_MEMORY, labels, process.memory_bytes)
        if process.utilization is not None:
            yield Point(metrics.PROCESS_UTILIZATION, labels, process.utilization / 100)

    def _own(self, allocations: Allocations) -> list[Allocation]:
        it = self._identity
        keys = [it.uuid, by_index(it.index), *(() if it.minor is None else (by_minor(it.minor),))]
        found = [*self._usage.allocations, *(a for key in keys for a in allocations.get(key, ()))]
        for instance in self._instances:
            for uuid in instance.uuids:
                number = instance.gpu_instance
                found += (replace(each, gpu_instance=number) for each in allocations.get(uuid, ()))
        return found

    def _charge_time(self, seconds: float, now: float) -> None:
        for account in self.accounts.values():
            if (share := account.share) is not None:
                account.add(metrics.ALLOCATED, share.time * seconds, now)
                if share.busy is not None:
                    account.add(metrics.BUSY, share.busy * seconds, now)

    def _charge_energy(self, joules: float, is_recent: bool, now: float) -> None:
        rest = joules
        for account in self.accounts.values():
            if (share := account.share) is not None:
                amount = joules * share.energy if is_recent else 0.0
                account.add(metrics.ENERGY, amount, now)
                rest -= amount
        # Rounding can leave a little below 0, and a counter must not fall.
        self._unattributed_joules = (self._unattributed_joules or 0.0) + max(rest, 0.0)
