"""The fake driver for pytest."""

import pytest

from tests.fake_nvml import CannotBuildError, FakeDriver
from tests.support.needs import lacking


@pytest.fixture(scope="session")
def new_fake_nvml(tmp_path_factory):
    """Makes a driver, for a fixture that outlives one test."""

    def make(without=()):
        try:
            return FakeDriver(tmp_path_factory.mktemp("nvml"), without)
        except CannotBuildError as error:
            return lacking(str(error))

    return make


@pytest.fixture
def fake_nvml(new_fake_nvml):
    """A driver with no GPU yet. Give `fake_nvml.env` to the process that is to load it."""
    return new_fake_nvml()
