"""Starts the NVML child, reads its messages, and makes sure that it ends."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import msgspec

from accelscope.sources.nvml.messages import LENGTH, Message, Orders

_MODULE = "accelscope.sources.nvml.child"
_POLITE_SECONDS = 0.8  # to release the driver
_KILLED_SECONDS = 0.3  # a process stuck inside the kernel outlasts any wait


class Child:
    """Uses Popen, because asyncio's subprocesses install a process-wide child watcher."""

    def __init__(self, orders: Orders) -> None:
        # The child imports from where this process does, and never from the working directory.
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", _MODULE, msgspec.json.encode(orders).decode()],
            stdin=subprocess.PIPE,  # never written: the child ends when this closes
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the agent, which then ends the child in order
        )
        self._reader = asyncio.StreamReader()
        self._transport: asyncio.ReadTransport | None = None
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)

    async def receive(self) -> Message | None:
        """The next message, or None once the child has ended."""
        if self._transport is None:
            self._transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(self._reader), self._process.stdout
            )
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            return self._decoder.decode(await self._reader.readexactly(length))
        except asyncio.IncompleteReadError:
            return None

    async def stop(self) -> str:
        """End the child, and say how it ended."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        self._process.stdin.close()
        try:
            await self._wait(_POLITE_SECONDS)
        finally:
            self._process.kill()
            (self._transport or self._process.stdout).close()
            await self._wait(_KILLED_SECONDS)
        code = self._process.returncode
        if code is None:
            return "stuck in the kernel"
        return f"exit status {code}" if code >= 0 else signal.strsignal(-code) or "a signal"

    async def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
