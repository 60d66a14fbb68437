"""The Compose files, read by Compose, and whether their parts point at each other."""

import json
from pathlib import Path, PurePosixPath

import pytest
import yaml

from tests.deploy.rig.programs import DEPLOY, attempt

pytestmark = pytest.mark.component


def services(*names):
    files = (f"--file={DEPLOY / 'compose' / name}" for name in ("compose.yaml", *names))
    done = attempt("docker-compose", *files, "config", "--format=json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def mounted(service, path):
    """The checkout's file that a container sees at this path."""
    inside = PurePosixPath(path)
    (mount,) = (each for each in service["volumes"] if inside.is_relative_to(each["target"]))
    return Path(mount["source"], inside.relative_to(mount["target"]))


def test_every_port_is_published_on_loopback_only():
    assert {port["host_ip"] for each in services().values() for port in each["ports"]} == {
        "127.0.0.1"
    }


def test_the_gpu_file_replaces_the_demo_with_all_gpus():
    agent = services("compose.gpu.yaml")["accelscope"]
    assert "--demo" in services()["accelscope"]["command"]
    assert "--demo" not in agent["command"]
    assert agent["deploy"]["resources"]["reservations"]["devices"][0]["count"] == -1


def test_prometheus_scrapes_the_agent_as_often_as_grafana_is_told():
    stack = services()
    config_path = stack["prometheus"]["command"][0].removeprefix("--config.file=")
    config = yaml.safe_load(mounted(stack["prometheus"], config_path).read_text())
    (job,) = (each for each in config["scrape_configs"] if each["job_name"] == "accelscope")
    port = stack["accelscope"]["ports"][0]["target"]
    assert job["static_configs"][0]["targets"] == [f"accelscope:{port}"]

    provisioned = mounted(stack["grafana"], "/etc/grafana/provisioning/datasources/accelscope.yaml")
    (source,) = yaml.safe_load(provisioned.read_text())["datasources"]
    assert source["url"] == f"http://prometheus:{stack['prometheus']['ports'][0]['target']}"
    assert source["jsonData"]["timeInterval"] == (config.get("global", {}) | job)["scrape_interval"]


def test_grafana_is_given_the_dashboards():
    grafana = services()["grafana"]
    provisioned = mounted(grafana, "/etc/grafana/provisioning/dashboards/accelscope.yaml")
    (provider,) = yaml.safe_load(provisioned.read_text())["providers"]
    home = mounted(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert home in mounted(grafana, provider["options"]["path"]).glob("*.json")
