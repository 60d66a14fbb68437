"""The shipped vmagent config, pushing into a real VictoriaMetrics."""

import os
import socket
import subprocess
from contextlib import contextmanager
from urllib.error import URLError
from urllib.parse import urlsplit

import pytest

from tests.monitoring import grafana
from tests.support.commands import http_get, running
from tests.support.needs import ROOT, program
from tests.support.prometheus import Prometheus
from tests.support.waiting import wait_for

pytestmark = pytest.mark.component


@contextmanager
def started(name, *flags, folder, env=None):
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            [program(name), "-memory.allowedBytes=128MB", *flags],
            cwd=folder, stderr=log, env=os.environ | (env or {}),
        )  # fmt: skip
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def victoria_metrics(folder):
    with socket.socket() as probe:  # it does not say which port it got for 0
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = "-search.latencyOffset=1ms", "-search.disableCache", "-storageDataPath=data"
    with started("victoria-metrics", f"-httpListenAddr={address}", *flags, folder=folder) as it:

        def answers():
            assert it.poll() is None, (folder / "victoria-metrics.log").read_text()
            try:
                return http_get(f"http://{address}/health")
            except URLError:
                return None

        wait_for(answers)
        yield Prometheus(f"http://{address}")


def test_a_node_that_pushes_is_stored_under_its_name_and_fills_the_dashboards(tmp_path):
    text = (ROOT / "deploy/vmagent/scrape.yml").read_text()
    with running("--demo") as agent, victoria_metrics(tmp_path) as store:
        text = text.replace('"127.0.0.1:10090"', urlsplit(agent.url).netloc).replace("15s", "1s")
        (tmp_path / "scrape.yml").write_text(text)
        flags = "-promscrape.config=scrape.yml", f"-remoteWrite.url={store.url}/api/v1/write"
        flags += "-remoteWrite.tmpDataPath=queue", "-remoteWrite.maxDiskUsagePerURL=1GB"
        with started(
            "vmagent", *flags, "-httpListenAddr=", folder=tmp_path, env={"NODE_NAME": "edge-7"}
        ):

            def stored():
                http_get(f"{store.url}/internal/force_flush")
                return store.query("count_over_time(demo_infer_tokens_total[1m]) >= 4")

            wait_for(stored, 60)
        (up,) = store.query("up[5m]")
        labels = {"job": "accelscope", "instance": "edge-7", "via": "vmagent"}
        assert up["metric"] == {"__name__": "up", **labels}
        # Not the last scrape, which may have missed its 1 s.
        now, filled = max(at for at, value in up["values"] if value == "1"), set()
        for name in grafana.NAMES:
            board = grafana.dashboard(name)
            view = grafana.View(store, board, now, 60, 1)
            for panel in grafana.panels(board):
                results = [view.ask(panel, each)["data"]["result"] for each in panel["targets"]]
                if all(results):
                    filled.add(panel["title"])
    assert {"GPU power", "Hottest", "GPUs by power", "Peaks against the cap"} <= filled
    assert {"Devices", "Quantiles of $latency", "Joules per token"} <= filled
    assert {"By namespace", "By Slurm job", "Power by namespace", "Idle allocations"} <= filled
