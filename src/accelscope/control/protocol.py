"""One line of JSON each way, on a socket of the agent's own in a directory of its user's own."""

import os
import socket
import struct
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

UID = "{uid}"
SUFFIX = ".sock"
MAX_LINE_BYTES = 1024

_CREDENTIALS = struct.Struct("iII")


class Request(Struct, frozen=True):
    command: Literal["pause", "resume"]
    seconds: Annotated[float, Meta(gt=0, le=1e7)] | None = None


class Reply(Struct, frozen=True):
    holders: list[int]
    """After a pause, the processes that still hold the driver."""


def open_directory(path: str) -> int:
    """A descriptor, so that the directory cannot be swapped once it has been checked."""
    directory = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if os.fstat(directory).st_mode & 0o022:
        os.close(directory)
        raise PermissionError("other users can write to it")
    return directory


def address(directory: int, name: str) -> str:
    """Also keeps the address within a Unix socket's 107 bytes, however long the real path."""
    return f"/proc/self/fd/{directory}/{name}"


def sockets(directory: int) -> list[Path]:
    return sorted(Path(address(directory, "")).glob(f"[0-9]*-*{SUFFIX}"))


def peer_uid(connection: socket.socket) -> int:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(raw)[1])
