import pytest

from tests.ingest.harness import Harness
from tests.support.statsd import socket_path  # noqa: F401 - a fixture


@pytest.fixture
def ingest():
    return Harness()
