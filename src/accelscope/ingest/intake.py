"""Tells the two formats apart, and has samples binned before they pile up."""

from collections.abc import Iterator

from accelscope.client import wire
from accelscope.ingest.batches import BatchParser
from accelscope.ingest.refusals import RefusedError
from accelscope.ingest.registry import Registry
from accelscope.ingest.statsd import StatsdParser

MAX_DATAGRAM_BYTES = 65536

_FLUSH_BYTES = 1 << 20


class Intake:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._lines = StatsdParser(registry)
        self._batches = BatchParser(registry)
        self._unflushed_bytes = 0

    def feed(self, datagram: bytes) -> Iterator[None]:
        """Takes the datagram as it is iterated, in steps of at most a few milliseconds."""
        self._unflushed_bytes += len(datagram)
        if self._unflushed_bytes > _FLUSH_BYTES:
            self._unflushed_bytes = 0
            self._registry.flush()
        if len(datagram) > MAX_DATAGRAM_BYTES:
            error = RefusedError("too_large", f"a datagram has at most {MAX_DATAGRAM_BYTES} bytes")
            self._registry.refusals.note(error, datagram)
            return iter(())
        return (self._batches if datagram.startswith(wire.MARK) else self._lines).feed(datagram)

    def take(self, datagram: bytes) -> None:
        """Take a datagram in one go."""
        for _ in self.feed(datagram):
            pass
