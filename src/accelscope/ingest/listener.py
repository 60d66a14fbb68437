"""Reads the sockets on the event loop, a few milliseconds at a time."""

import asyncio
import logging
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic

from accelscope.config.schema import Statsd
from accelscope.ingest import metrics, sockets
from accelscope.ingest.intake import MAX_DATAGRAM_BYTES, Intake
from accelscope.model.metrics import Family

log = logging.getLogger(__name__)

_SLICE_SECONDS = 0.002
# Waking for each datagram costs two to three times as much as reading them in bursts.
_REST_SECONDS = 0.02
_REST_BELOW_BYTES = 1 << 18
_SO_MEMINFO = 55
_MEMINFO = struct.Struct("=32xI")  # SK_MEMINFO_DROPS is the ninth number


class Reader:
    def __init__(self, bound: socket.socket, intake: Intake, may_rest: bool) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket = bound
        self._intake = intake
        self._may_rest = may_rest
        self._steps: Iterator[None] = iter(())
        self._burst_bytes = 0
        self._next_turn: asyncio.Handle | None = None
        self._loop.add_reader(bound, self._turn)
        self.datagrams = 0

    def close(self) -> None:
        self._loop.remove_reader(self._socket)
        if self._next_turn is not None:
            self._next_turn.cancel()

    def _turn(self) -> None:
        try:
            drained = self._read_until(monotonic() + _SLICE_SECONDS)
        except Exception:
            log.exception("A datagram could not be taken")
            drained = False
        rests = drained and self._may_rest and 0 < self._burst_bytes < _REST_BELOW_BYTES
        if drained:
            self._burst_bytes = 0
        if rests or not drained:
            if self._next_turn is None:
                self._loop.remove_reader(self._socket)
            self._next_turn = self._loop.call_later(_REST_SECONDS * rests, self._turn)
        elif self._next_turn is not None:
            self._next_turn = None
            self._loop.add_reader(self._socket, self._turn)

    def _read_until(self, deadline: float) -> bool:
        """True if nothing is left."""
        while True:
            for _ in self._steps:
                if monotonic() >= deadline:
                    return False
            if monotonic() >= deadline:
                return False
            try:
                datagram = self._socket.recv(MAX_DATAGRAM_BYTES + 1)
            except BlockingIOError:
                return True
            self.datagrams += 1
            self._burst_bytes += len(datagram)
            self._steps = self._intake.feed(datagram)


class Listener:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._readers: dict[str, Reader] = {}
        self._udp: socket.socket | None = None
        self._kernel_dropped = 0

    @contextmanager
    def listening(self, settings: Statsd) -> Iterator[None]:
        with ExitStack() as stack:
            if settings.listen_udp is not None:
                self._udp = stack.enter_context(sockets.udp(settings.listen_udp))
                may_rest = sockets.has_large_buffer(self._udp)
                self._readers["udp"] = Reader(self._udp, self._intake, may_rest)
                stack.callback(self._readers["udp"].close)
            if settings.listen_unixgram is not None:
                bound = stack.enter_context(sockets.unixgram(Path(settings.listen_unixgram)))
                # Its queue holds 11 datagrams by default, whatever its buffer, so it never rests.
                self._readers["unixgram"] = Reader(bound, self._intake, may_rest=False)
                stack.callback(self._readers["unixgram"].close)
            yield

    def families(self) -> Iterator[Family]:
        if self._readers:
            counts = (((name,), reader.datagrams) for name, reader in self._readers.items())
            yield Family(metrics.DATAGRAMS, tuple(counts))
        if self._udp is not None:
            with suppress(OSError, struct.error):  # gVisor has no such option
                meminfo = self._udp.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size)
                (dropped,) = _MEMINFO.unpack(meminfo)
                self._kernel_dropped += (dropped - self._kernel_dropped) % 2**32
                yield Family(metrics.KERNEL_DROPPED, (((), self._kernel_dropped),))
