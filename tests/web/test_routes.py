import gzip
from urllib.error import HTTPError

import pytest
from prometheus_client.openmetrics import parser as openmetrics

from tests.support.commands import http_get, running
from tests.support.scrape import Scrape

FIELDS = {
    "gpu_utilization",
    "memory_utilization",
    "tensor_core_utilization",
    "bandwidth_utilization",
    "temperature",
    "power_consumption",
}


@pytest.fixture(scope="module")
def agent():
    with running("--demo") as started:
        started.scrape_when(lambda scrape: scrape.all("device_up"))
        yield started


def test_metrics_are_plain_text_by_default(agent):
    headers, body = http_get(f"{agent.url}/metrics")
    assert headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
    assert "Content-Encoding" not in headers
    assert Scrape.of_text(body.decode()).get("process_resident_memory_bytes") > 0


def test_openmetrics_with_gzip_passes_the_strict_parser(agent):
    asked = {"Accept": "application/openmetrics-text;version=1.0.0", "Accept-Encoding": "gzip"}
    headers, body = http_get(f"{agent.url}/metrics", asked)
    assert headers["Content-Type"].startswith("application/openmetrics-text; version=1.0.0")
    assert headers["Content-Encoding"] == "gzip"
    scrape = Scrape(openmetrics.text_string_to_metric_families(gzip.decompress(body).decode()))
    assert len(scrape.all("device_energy_joules_total")) == 8


@pytest.mark.parametrize("path", ["/-/healthy", "/-/ready"])
def test_probes_answer(agent, path):
    assert http_get(agent.url + path)[1] == b"OK\n"


def test_the_front_page_links_to_the_metrics(agent):
    assert b'href="metrics"' in http_get(agent.url)[1]


def test_an_unknown_path_is_not_found(agent):
    with pytest.raises(HTTPError, match="404") as caught:
        http_get(f"{agent.url}/metric")
    caught.value.close()


def test_the_snapshot_has_the_documented_shape(agent):
    snapshot = agent.snapshot()
    assert {"timestamp", "devices", "host", "tpu_topology"} <= snapshot.keys()
    assert [device["index"] for device in snapshot["devices"]] == list(range(8))
    device = snapshot["devices"][0]
    assert {"kind", "index", "uuid", "model", "status", "state", "missing"} <= device.keys()
    assert device["state"].keys() == snapshot["host"]["state"].keys() == FIELDS
    assert 0 < snapshot["host"]["state"]["memory_utilization"] < 100
