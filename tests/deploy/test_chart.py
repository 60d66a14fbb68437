"""What the Helm chart renders and refuses."""

import json
import re

import pytest
import yaml

from accelscope.model.version import VERSION
from tests.deploy.rig.chart import objects, render, try_render
from tests.deploy.rig.programs import CHART, DEPLOY, output
from tests.support.commands import accelscope
from tests.support.needs import ROOT

pytestmark = pytest.mark.component

TRICKY = 'a: "b"\n- {{ .Release.Name }} #c \\ $(d) é\n---\n'


def pod(values):
    return objects("DaemonSet", values)[0]["spec"]["template"]


def test_the_chart_passes_lint():
    assert "0 chart(s) failed" in output(
        "helm", "lint", "--strict", "--set=image.repository=x", "--kube-version=1.34.0", CHART
    )


def test_every_manifest_names_this_release_of_the_image():
    texts = [render({}), *(path.read_text() for path in DEPLOY.glob("[ck]*/*.yaml"))]
    texts += [path.read_text() for path in (ROOT / "docs").glob("*.md")]
    assert set(re.findall(r"accelscope:(\d+\.[\w.]*\w)", "".join(texts))) == {VERSION}


def test_by_default_there_is_only_a_daemonset_that_asks_for_no_gpu():
    kinds = [each["kind"] for each in yaml.safe_load_all(render({}))]
    assert sorted(kinds) == ["ConfigMap", "DaemonSet"]
    resources = pod({})["spec"]["containers"][0]["resources"]
    assert {*resources["requests"], *resources["limits"]} == {"cpu", "memory"}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {"repository": ""}}, "image.repository"),
        ({"podMonitr": {}}, "podMonitr"),
        ({"rapl": {"enabled": "yes"}}, "rapl"),
        ({"port": 80}, "port"),
        ({"resources": {"limits": {"nvidia.com/gpu": 1}}}, "nvidia.com/gpu"),
        ({"webConfig": {"tls": True}}, "webConfig.secretName"),
        ({"config": {"web": {"listen_address": ":1"}}}, "use the value port"),
        ({"config": {"statsd.listen_udp": ":1"}}, "use the value statsd"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, cause):
    done = try_render(values)
    assert done.returncode != 0
    assert cause in done.stderr


def test_settings_mean_the_same_in_the_values_as_in_a_file(tmp_path):
    settings = """
      interval: 500ms
      devices: {exclude: [7]}
      statsd: {max_series: 1000000, rules: [{match: "*_size", resolution: off}]}
      histograms: {latency: {edges: [0.00001, 1, 20000000]}}
    """
    (rendered,) = objects("ConfigMap", f"image: {{repository: x}}\nconfig:{settings}")
    printed = []
    for text in settings, rendered["data"]["config.yaml"]:
        (tmp_path / "config.yaml").write_text(text)
        done = accelscope("check-config", "--print", tmp_path / "config.yaml")
        assert done.returncode == 0, done.stderr
        printed.append(done.stdout)
    assert printed[0] == printed[1]


def test_a_changed_setting_restarts_the_pods():
    assert pod({"config": {"interval": "2s"}}) != pod({"config": {"interval": "3s"}})


def test_users_text_stays_text():
    values = {
        "image": {"repository": TRICKY},
        "config": {"path": {"sysfs": TRICKY}},
        "podAnnotations": {"note": TRICKY},
        "priorityClassName": TRICKY,
        "webConfig": {"secretName": TRICKY},
        "extraEnv": [{"name": "NOTE", "value": TRICKY}],
    }
    template = pod(values)
    (container,) = template["spec"]["containers"]
    assert container["image"] == f"{TRICKY}:{VERSION}"
    assert container["env"][-1]["value"] == TRICKY
    assert template["metadata"]["annotations"]["note"] == TRICKY
    assert template["spec"]["priorityClassName"] == TRICKY
    assert template["spec"]["volumes"][-1]["secret"]["secretName"] == TRICKY
    config = objects("ConfigMap", values)[0]["data"]["config.yaml"]
    assert yaml.safe_load(config) == values["config"]


def test_the_podmonitor_finds_the_pods_and_follows_tls():
    password = {"password": {"name": "scrape", "key": "password"}}
    values = {
        "podLabels": {"app.kubernetes.io/name": "other"},
        "webConfig": {"secretName": "web", "tls": True},
        "podMonitor": {"enabled": True, "basicAuth": password},
    }
    spec, template = objects("PodMonitor", values)[0]["spec"], pod(values)
    (endpoint,) = spec["podMetricsEndpoints"]
    assert spec["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    assert endpoint["port"] == template["spec"]["containers"][0]["ports"][0]["name"]
    assert (endpoint["scheme"], endpoint["basicAuth"]) == ("https", password)


@pytest.fixture(scope="module")
def packaged(tmp_path_factory):
    """Away from the checkout, into which the chart's links point."""
    folder = tmp_path_factory.mktemp("chart")
    output("helm", "package", CHART, "--destination", folder)
    return next(folder.glob("*.tgz"))


def test_the_package_has_the_rules_as_they_are(packaged):
    rules = objects("PrometheusRule", {"prometheusRule": {"enabled": True}}, chart=packaged)
    files = (DEPLOY / "prometheus" / name for name in ("alerts.yml", "recording.yml"))
    assert [each["spec"] for each in rules] == [yaml.safe_load(f.read_text()) for f in files]


def test_the_package_has_every_dashboard_as_it_is(packaged):
    maps = objects("ConfigMap", {"dashboards": {"enabled": True}}, chart=packaged)
    marked = [each["data"] for each in maps if "grafana_dashboard" in each["metadata"]["labels"]]
    shipped = {name: json.loads(text) for data in marked for name, text in data.items()}
    files = (DEPLOY / "grafana" / "dashboards").glob("*.json")
    assert shipped == {f"accelscope-{each.name}": json.loads(each.read_text()) for each in files}
