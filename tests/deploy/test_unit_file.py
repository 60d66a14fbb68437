"""The unit and its drop-ins, read by systemd's own tools."""

import shutil
import sys

import pytest

from tests.deploy.rig.programs import DEPLOY, attempt

pytestmark = pytest.mark.component

DROP_INS = sorted((DEPLOY / "systemd" / "drop-ins").glob("*.conf"))
CHOICES = {"plain": [], "all": DROP_INS} | {each.stem: [each] for each in DROP_INS}


def install(folder, drop_ins, edit=lambda text: text):
    text = (DEPLOY / "systemd" / "accelscope.service").read_text()
    unit = folder / "accelscope.service"
    unit.write_text(edit(text).replace("/opt/accelscope/bin/accelscope", sys.executable))
    (folder / "accelscope.service.d").mkdir()
    for each in drop_ins:
        shutil.copy(each, folder / "accelscope.service.d")
    return unit


def verify(unit):
    # Without this flag, a misspelled key is only a warning.
    return attempt("systemd-analyze", "verify", "--recursive-errors=no", unit)


def judge(unit):
    return attempt("systemd-analyze", "security", "--offline=true", "--threshold=25", unit)


@pytest.mark.parametrize("choice", CHOICES)
def test_the_unit_is_valid_and_its_exposure_at_most_2_5(tmp_path, choice):
    unit = install(tmp_path, CHOICES[choice])
    verified, judged = verify(unit), judge(unit)
    assert verified.returncode == 0, verified.stderr
    assert judged.returncode == 0, judged.stdout


def test_a_misspelled_key_in_a_drop_in_would_be_noticed(tmp_path):
    (tmp_path / "bad.conf").write_text("[Service]\nProtectProcs=default\n")
    assert "ProtectProcs" in (done := verify(install(tmp_path, [tmp_path / "bad.conf"]))).stderr
    assert done.returncode != 0


def test_a_unit_without_its_hardening_would_be_noticed(tmp_path):
    done = judge(install(tmp_path, [], lambda text: text.partition("CapabilityBoundingSet")[0]))
    assert "Overall exposure level" in done.stdout
    assert done.returncode != 0
