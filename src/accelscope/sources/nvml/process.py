"""Starts the NVML child, reads its messages, and makes sure that it ends."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from accelscope.sources.custody import Custody
from accelscope.sources.nvml.messages import LENGTH, Message, Orders
from accelscope.sources.workers import search_path, start_module

log = logging.getLogger(__name__)

_MODULE = "accelscope.sources.nvml.child"
_POLITE_SECONDS = 0.8  # to release the driver
_KILLED_SECONDS = 0.3  # a process stuck inside the kernel outlasts any wait
_MAX_LOGGED_BYTES = 8192  # for each child
_NOT_CRASHES = (None, 0, -signal.SIGKILL, -signal.SIGTERM)


class _Output(asyncio.Protocol):
    """Logs what the child prints. Given our standard error, a stuck child would hold it open."""

    def __init__(self) -> None:
        self._left = _MAX_LOGGED_BYTES

    def data_received(self, data: bytes) -> None:
        if text := data[: self._left].decode(errors="backslashreplace").strip():
            log.warning("The driver's process printed: %r", text)
        self._left = max(0, self._left - len(data))


class Child:
    """It ends at a byte on its standard input, or when that closes."""

    def __init__(self, orders: Orders, library_dirs: Sequence[str], custody: Custody) -> None:
        self._process = start_module(
            _MODULE,
            msgspec.json.encode(orders).decode(),
            LD_LIBRARY_PATH=search_path(os.environ.get("LD_LIBRARY_PATH"), *library_dirs),
        )
        self._custody = custody
        custody.add(self._process)
        self._reader = asyncio.StreamReader()
        self._transports: list[asyncio.ReadTransport] = []
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)

    @property
    def crashed(self) -> bool:
        return self._process.returncode not in _NOT_CRASHES

    @property
    def ending(self) -> str:
        """How it ended, after `stop`."""
        code = self._process.returncode
        if code is None:
            return "stuck in the kernel"
        return f"exit status {code}" if code >= 0 else signal.strsignal(-code) or "a signal"

    async def receive(self) -> Message | None:
        """The next message, or None once the child has ended."""
        if not self._transports:
            connect = asyncio.get_running_loop().connect_read_pipe
            for protocol, pipe in (
                (lambda: asyncio.StreamReaderProtocol(self._reader), self._process.stdout),
                (_Output, self._process.stderr),
            ):
                self._transports.append((await connect(protocol, pipe))[0])
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return self._decoder.decode(await self._reader.readexactly(length))
        except asyncio.IncompleteReadError:
            return None

    async def stop(self) -> None:
        stdin, *outputs = self._process.stdin, self._process.stdout, self._process.stderr
        assert stdin is not None
        with suppress(BrokenPipeError), stdin:
            stdin.write(b".")  # closing is not enough while a fork of this process has the pipe
        try:
            await self._wait(_POLITE_SECONDS)
        finally:
            self._process.kill()
            for transport in self._transports:
                transport.close()
            for pipe in filter(None, outputs[len(self._transports) :]):
                pipe.close()
            await self._wait(_KILLED_SECONDS)
            self._custody.add(self._process, killed=True)

    async def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
