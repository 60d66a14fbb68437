"""The books of all devices, and what they share: allocations, scrapers and the limit."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from accelscope.config.schema import Workloads
from accelscope.model.metrics import Point
from accelscope.model.readings import DeviceReading, Identity
from accelscope.model.workloads import Allocation, ProcessSnapshot, WorkloadSnapshot
from accelscope.workloads import metrics
from accelscope.workloads.audience import Audience
from accelscope.workloads.book import Allocations, Book


class Ledger:
    def __init__(self, settings: Workloads, clock: Callable[[], float]) -> None:
        self.settings = settings
        self.audience = Audience()
        self._clock = clock
        self._books: dict[str, Book] = {}
        self._by_source: dict[str, Sequence[Allocation]] = {}
        self._allocations: Allocations = {}

    def put(self, identity: Identity, reading: DeviceReading, joules: float | None) -> None:
        if reading.usage is None or not self.settings.enabled:
            return
        if identity.uuid not in self._books:
            self._books[identity.uuid] = Book(identity, self._make_room)
        self._books[identity.uuid].put(reading, joules, self._allocations, self._clock())

    def put_allocations(self, source: str, allocations: Sequence[Allocation]) -> None:
        if allocations == self._by_source.get(source, []):
            return
        self._by_source[source] = allocations
        by_device = defaultdict(list)
        for each in chain.from_iterable(self._by_source.values()):
            by_device[each.device].append(each)
        self._allocations = dict(by_device)
        for book in self._books.values():
            book.divide(self._allocations, self._clock())

    def lose_sight(self, uuid: str) -> None:
        if uuid in self._books:
            self._books[uuid].lose_sight(self._allocations, self._clock())

    def forget(self, uuid: str) -> None:
        self._books.pop(uuid, None)

    def tick(self) -> None:
        """Show the counters that have been seen at 0, and drop workloads that ended long ago."""
        now = self._clock()
        seen_until = self.audience.seen_until(now)
        for book in self._books.values():
            for owner, account in list(book.accounts.items()):
                account.reveal(seen_until, now)
                if account.share is None and now - account.changed_at > self.settings.keep_finished:
                    book.close(owner)

    def gaps(self, uuid: str) -> list[str]:
        return self._books[uuid].gaps() if uuid in self._books else []

    def workloads(self, uuid: str) -> tuple[WorkloadSnapshot, ...]:
        return self._books[uuid].snapshot() if uuid in self._books else ()

    def processes(self, uuid: str) -> tuple[ProcessSnapshot, ...] | None:
        is_wanted = self.settings.processes and uuid in self._books
        return tuple(self._books[uuid].processes) if is_wanted else None

    def points(self) -> Iterator[Point]:
        books = self._books.values()
        over_limit = sum(book.refused for book in books)
        for book in books:
            yield from book.points()
        if self.settings.processes:
            processes = [(book, process) for book in books for process in book.processes]
            for book, process in processes[: self.settings.limit]:
                yield from book.process_points(process)
            over_limit += len(processes[self.settings.limit :])
        if books:
            yield Point(metrics.OVER_LIMIT, (), over_limit)

    def _make_room(self) -> bool:
        """At the limit, a finished workload gives way once each scraper has its last values."""
        books = self._books.values()
        if sum(len(book.accounts) for book in books) < self.settings.limit:
            return True
        seen_until = self.audience.seen_until(self._clock())
        for book in books:
            for owner in [o for o, each in book.accounts.items() if each.is_spent(seen_until)]:
                book.close(owner)
        return sum(len(book.accounts) for book in books) < self.settings.limit
