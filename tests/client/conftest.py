import pytest

from tests.support.statsd import listening, socket_path  # noqa: F401 - a fixture


@pytest.fixture(scope="module")
def agent():
    with listening() as started:
        yield started
