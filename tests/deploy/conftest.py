import os
import tempfile
from pathlib import Path

import pytest

from tests.deploy.rig.guest import booted, payload_disk
from tests.deploy.rig.images import GUEST_FILES
from tests.support.needs import lacking


@pytest.fixture(scope="session")
def payload():
    if os.geteuid() != 0 or not (GUEST_FILES / "disk.img").exists():
        lacking("this needs root and the guest's disk: run `make test-deploy` as root")
    with tempfile.TemporaryDirectory() as folder:
        yield payload_disk(Path(folder))


@pytest.fixture(scope="module")
def folder():
    """Short, because a socket's path has at most 107 bytes."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture(scope="module")
def guest(payload, folder):
    with booted(folder, payload) as machine:
        yield machine
