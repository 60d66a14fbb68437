"""The agent's end of the control socket."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import msgspec

from accelscope.control import protocol
from accelscope.control.protocol import Reply, Request
from accelscope.sources.custody import Custody

log = logging.getLogger(__name__)

_REQUEST_SECONDS = 5.0
_MAX_CONNECTIONS = 16


@asynccontextmanager
async def serving(template: str, custody: Custody) -> AsyncIterator[None]:
    """An agent that cannot have its socket says so and runs on, since metrics matter more."""
    path = template.replace(protocol.UID, str(os.geteuid()))
    async with AsyncExitStack() as stack:
        try:
            listener = _bind(stack, path)
        except OSError as error:
            log.warning(
                "accelscope pause will not reach this agent: control.directory %s: %s",
                path,
                error.strerror or error,
            )
        else:
            desk = _Desk(custody)
            server = await asyncio.start_unix_server(
                desk.accept, sock=listener, limit=protocol.MAX_LINE_BYTES
            )
            stack.push_async_callback(desk.close)
            stack.callback(server.close)
        yield


def _bind(stack: AsyncExitStack, path: str) -> socket.socket:
    Path(path).mkdir(0o700, exist_ok=True)
    directory = protocol.open_directory(path)
    stack.callback(os.close, directory)
    if os.fstat(directory).st_uid != os.geteuid():
        raise PermissionError("it belongs to another user")
    _remove_dead_sockets(directory)
    # Containers that share the directory can have the same process id.
    draft = Path(protocol.address(directory, f"{os.getpid()}-{secrets.token_hex(4)}"))
    final = draft.with_suffix(protocol.SUFFIX)
    listener = stack.enter_context(socket.socket(socket.AF_UNIX))
    listener.bind(str(draft))
    draft.chmod(0o600)
    listener.listen()
    draft.rename(final)  # only now, or another agent could take it for dead
    stack.callback(final.unlink, missing_ok=True)
    return listener


def _remove_dead_sockets(directory: int) -> None:
    for path in protocol.sockets(directory):
        with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
            probe.setblocking(False)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                if path.is_socket():
                    path.unlink()


class _Desk:
    def __init__(self, custody: Custody) -> None:
        self._custody = custody
        self._tasks: set[asyncio.Task[None]] = set()

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        allowed = protocol.peer_uid(writer.get_extra_info("socket")) in (0, os.geteuid())
        if not allowed or len(self._tasks) >= _MAX_CONNECTIONS:
            writer.close()
            return
        task = asyncio.create_task(self._answer(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: writer.close())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            line = await asyncio.wait_for(reader.readline(), _REQUEST_SECONDS)
            request = msgspec.json.decode(line, type=Request)
        except (OSError, ValueError, RecursionError):
            return
        holders = []
        if request.command == "pause":
            holders = await self._custody.pause(request.seconds)
        else:
            self._custody.resume()
        writer.write(msgspec.json.encode(Reply(holders)) + b"\n")
