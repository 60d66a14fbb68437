import pytest

from tests.sources.smilog.logs import report_of


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "power.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def read(saved):
    return lambda content: report_of(saved(content))
