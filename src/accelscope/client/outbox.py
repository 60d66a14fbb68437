"""Values that wait for the agent, up to a bound, and their packing into datagrams."""

import struct
from collections import deque
from typing import NamedTuple

from accelscope.client import wire
from accelscope.client.link import Link, Outcome

MAX_BYTES = 8 << 20

_MAX_KEY_BYTES = 1300  # beyond what the agent takes, and within the smallest datagram
_ENTRY_BYTES = 200  # an entry's objects, apart from its key and values


class _Entry(NamedTuple):
    kind: bytes
    key: bytes
    values: bytes  # float64

    @property
    def cost(self) -> int:
        return _ENTRY_BYTES + len(self.key) + len(self.values)


class Outbox:
    """Not thread-safe: the sender's lock guards it."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque()
        self._unreported = 0
        self._last_sent = 0
        self.bytes = 0
        self.dropped = 0

    def __bool__(self) -> bool:
        return bool(self._entries or self._unreported)

    def has_room(self, key: bytes) -> bool:
        return self._room(key) >= 8

    def add(self, kind: bytes, key: bytes, values: bytes) -> None:
        """Keep as many of the values as fit, and count the rest as dropped."""
        kept = values[: self._room(key) // 8 * 8] if len(key) <= _MAX_KEY_BYTES else b""
        self.drop((len(values) - len(kept)) // 8)
        piece = 1 << 18  # so that cutting off a datagram's worth copies little
        for start in range(0, len(kept), piece):
            self._entries.append(_Entry(kind, key, kept[start : start + piece]))
            self.bytes += self._entries[-1].cost

    def drop(self, count: int) -> None:
        self.dropped += count
        self._unreported += count

    def send_one(self, link: Link) -> Outcome:
        # Taken out before the send, so that a KeyboardInterrupt cannot have them sent twice.
        reported, self._unreported = self._unreported, 0
        start = wire.HEADER
        if reported:
            start += wire.record(wire.DROPPED, b"", struct.pack("<d", reported))
        entries = self._take(link.datagram_bytes - len(start))
        outcome = link.send(b"".join([start, *(wire.record(*entry) for entry in entries)]))
        if outcome is Outcome.SENT:
            self._last_sent = reported + sum(len(entry.values) for entry in entries) // 8
            return outcome
        self._unreported += reported
        self._entries.extendleft(reversed(entries))
        self.bytes += sum(entry.cost for entry in entries)
        if outcome is Outcome.PREVIOUS_LOST:
            self.drop(self._last_sent)
            self._last_sent = 0
        return outcome

    def _room(self, key: bytes) -> int:
        return max(0, MAX_BYTES - self.bytes - _ENTRY_BYTES - len(key))

    def _take(self, room: int) -> list[_Entry]:
        taken = []
        while self._entries:
            entry = self._entries[0]
            room -= wire.RECORD.size + len(entry.key)
            if room < 8:
                break
            self.bytes -= self._entries.popleft().cost
            if len(entry.values) > room:
                cut = room // 8 * 8
                self._entries.appendleft(entry._replace(values=entry.values[cut:]))
                self.bytes += self._entries[0].cost
                entry = entry._replace(values=entry.values[:cut])
            taken.append(entry)
            room -= len(entry.values)
        return taken
