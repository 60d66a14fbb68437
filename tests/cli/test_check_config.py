import pytest
import yaml

from accelscope.cli.options import RUN_FLAGS
from accelscope.config.load import settings
from tests.support.commands import accelscope, running
from tests.support.needs import ROOT


def test_the_shipped_file_is_valid():
    result = accelscope("check-config", "config.yaml", cwd=ROOT)
    assert (result.returncode, result.stdout, result.stderr) == (0, "config.yaml is valid\n", "")


def test_a_web_config_is_checked_by_the_flag_that_run_takes(tmp_path):
    arguments = "check-config", "--web.config.file", "web.yml"
    (tmp_path / "web.yml").write_text("http_server_config:\n  http2: false\n")
    result = accelscope(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "web.yml is valid\n")
    (tmp_path / "web.yml").write_text("basic_auth_users:\n  prometheus: not-a-hash\n")
    result = accelscope(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert "web.yml, line 2" in result.stderr


def test_print_shows_the_environment_over_the_file_over_the_defaults(tmp_path):
    (tmp_path / "c.yaml").write_text("interval: 2s\nlog:\n  level: debug\n")
    env = {"ACCELSCOPE_CONFIG_FILE": str(tmp_path / "c.yaml"), "ACCELSCOPE_INTERVAL": "500ms"}
    shown = yaml.safe_load(accelscope("check-config", "--print", env=env).stdout)
    assert (shown["interval"], shown["log.level"], shown["demo"]) == ("0.5s", "debug", False)


def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text("demo: true\ndevices:\n  include: [0, 1]\n  exclude: [3]\n")
    env = {"ACCELSCOPE_DEVICES_INCLUDE": "4,5", "ACCELSCOPE_DEVICES_EXCLUDE": "2"}
    flags = "--config.file", tmp_path / "c.yaml", "--devices.include=2,3"
    with running(*flags, env=env) as agent:
        devices = agent.scrape_when(lambda scrape: scrape.all("device_up")).all("device_up")
    assert [device.labels["index"] for device in devices] == ["3"]


def test_each_flag_stands_for_a_key():
    assert {flag.key for flag in RUN_FLAGS} <= settings().keys()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check-config", "typo.yaml"], "typo.yaml, line 1: unknown key 'intervl'; the nearest"),
        (["check-config", "no\nsuch.yaml"], "no\\nsuch.yaml: No such file"),
        (["check-config", "."], "Is a directory"),
        (["check-config", "replay.yaml"], "gone.csv"),
        (["run", "--interval=5"], "--interval: interval: expected a duration with its unit"),
        (["run", "--intervl=5s"], "--interval"),
        (["run", "--path.sysfs=typo.yaml"], "path.sysfs: typo.yaml is not a directory"),
        (["run", f"--path.procfs={'x' * 300}"], "is not a directory"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_status_2(tmp_path, arguments, cause):
    (tmp_path / "typo.yaml").write_text("intervl: 2s\n")
    (tmp_path / "replay.yaml").write_text("replay:\n  file: gone.csv\n")
    result = accelscope(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr
