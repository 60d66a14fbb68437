import pytest

from tests.sources.host.trees import Tree


@pytest.fixture
def sysfs(tmp_path):
    tree = Tree(tmp_path / "sys")
    yield tree
    tree.release_all()
