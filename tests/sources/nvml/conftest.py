import json

import pytest

from tests.support.commands import accelscope


@pytest.fixture(scope="module")
def driver(new_fake_nvml):
    return new_fake_nvml()


@pytest.fixture
def snapshot(fake_nvml):
    """Runs `accelscope snapshot --json` over the fake driver."""

    def take(*args):
        result = accelscope("snapshot", "--json", *args, env=fake_nvml.env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout) | {"log": result.stderr}

    return take
