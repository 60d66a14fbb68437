"""An agent that takes applications' metrics on both of its sockets."""

import re
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.commands import running


@pytest.fixture
def socket_path():
    """Short, because a socket's path has at most 107 bytes."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "statsd.sock"


@contextmanager
def listening(*args, env=None):
    """As `running`, with the agent's UDP `port` and Unix `path`. With no `env`, it is a demo."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/statsd.sock"
        flags = "--statsd.listen-udp=127.0.0.1:0", f"--statsd.listen-unixgram={path}"
        with running(*flags, *args, *([] if env else ["--demo"]), env=env) as agent:
            agent.path, agent.port = path, int(re.search(r"udp://127.0.0.1:(\d+)", agent.log)[1])
            yield agent
