"""Data files and programs that a test needs. A missing one fails in CI and skips elsewhere."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("TEST_DATA_DIR", ROOT.parent / "shared" / "data"))
TOOLS = ROOT / ".tools" / "bin"


def lacking(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def data_file(name):
    """Other people's recordings, read in place. docs/development.md says where they come from."""
    if not (DATA / name).exists():
        lacking(f"the recording {name} is missing: see docs/development.md")
    return DATA / name


def program(name):
    path = shutil.which(name, path=os.pathsep.join([str(TOOLS), os.environ["PATH"]]))
    if path is None:
        lacking(f"{name} is not installed")
    return path
