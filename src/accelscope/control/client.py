"""The commands' end of the control socket. A GPU is free only once every agent has let go."""

import glob
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import msgspec

from accelscope.control import protocol
from accelscope.control.protocol import Reply, Request
from accelscope.sources.custody import RELEASE_SECONDS

_MAX_AGENTS = 64  # in one directory


class Outcome(NamedTuple):
    agent: str
    problem: str | None


def ask_all(template: str, request: Request) -> list[Outcome]:
    """Root reaches every user's agents, and asks them together: any may be slow to answer."""
    uid = "[0-9]*" if os.geteuid() == 0 else str(os.geteuid())
    outcomes, asked = [], []
    with ExitStack() as stack, ThreadPoolExecutor(2 * _MAX_AGENTS) as pool:
        for path in glob.glob(glob.escape(template).replace(protocol.UID, uid)):  # noqa: PTH207
            try:
                owner = os.lstat(path).st_uid
                if path != template.replace(protocol.UID, str(owner)):
                    continue  # no agent would use it
                directory = protocol.open_directory(path)
            except OSError as error:
                outcomes.append(Outcome(path, error.strerror or str(error)))
                continue
            stack.callback(os.close, directory)
            for each in protocol.sockets(directory)[:_MAX_AGENTS]:
                asked.append(pool.submit(_outcome, each, owner, request))
    return [*outcomes, *filter(None, (each.result() for each in asked))]


def _outcome(path: Path, owner: int, request: Request) -> Outcome | None:
    agent = f"agent {path.name.partition('-')[0]}"
    try:
        return Outcome(agent, _ask(path, owner, request))
    except (ConnectionRefusedError, FileNotFoundError):
        return None  # left by an agent that was killed
    except (OSError, ValueError, RecursionError) as error:
        return Outcome(agent, f"no valid answer: {error}")


def _ask(path: Path, owner: int, request: Request) -> str | None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(RELEASE_SECONDS + 5)
        connection.connect(str(path))
        if protocol.peer_uid(connection) != owner:
            return "the socket is not served by the directory's owner"
        connection.sendall(msgspec.json.encode(request) + b"\n")
        reply = msgspec.json.decode(connection.recv(protocol.MAX_LINE_BYTES), type=Reply)
    if reply.holders:
        return f"the driver is still held by process {', '.join(map(str, reply.holders))}"
    return None
