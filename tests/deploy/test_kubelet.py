"""The sidecars and the chart on a real kubelet. NVIDIA's plugins and runtime are stand-ins."""

from contextlib import contextmanager

import pytest

from tests.deploy.rig import images
from tests.deploy.rig.chart import render
from tests.deploy.rig.guest import PATIENCE_SECONDS
from tests.deploy.rig.programs import DEPLOY
from tests.deploy.rig.rapl import made_up_rapl
from tests.deploy.rig.readings import has_rapl, lacks_kernel_log, paused_gpus, sampled_gpus
from tests.deploy.rig.web_config import PASSWORD, USER, web_config
from tests.support.waiting import wait_for

pytestmark = pytest.mark.deploy

LIST_GPUS = """
import pynvml
pynvml.nvmlInit()
for index in range(pynvml.nvmlDeviceGetCount()):
    print(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
"""


@pytest.fixture(scope="module")
def cluster(folder, guest):
    from tests.deploy.rig.node import cluster_with_node  # needs grpcio, which `make test` lacks

    with cluster_with_node(folder, guest) as cluster:
        for level in "restricted", "privileged":
            cluster.namespace(level, level)
        yield cluster


class Pod:
    def __init__(self, cluster, found):
        self._cluster = cluster
        self._where = found["metadata"]["name"], f"--namespace={found['metadata']['namespace']}"
        self.address = f"{found['status']['podIP']}:10090"

    def exec(self, container, *command):
        return self._cluster.kubectl("exec", *self._where, "-c", container, "--", *command)

    @property
    def restarts(self):
        status = self._cluster.get("pod", *self._where)["status"]
        statuses = status["containerStatuses"] + status.get("initContainerStatuses", [])
        return sum(each["restartCount"] for each in statuses)


@contextmanager
def ready_pod(cluster, manifest, namespace="restricted"):
    where = f"--namespace={namespace}"

    def pods():
        return cluster.get("pods", where)["items"]

    def ready(pod):
        conditions = pod["status"].get("conditions", [])
        return any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)

    cluster.kubectl("apply", where, "-f-", input=manifest)
    try:
        (found,) = wait_for(lambda: list(filter(ready, pods())), PATIENCE_SECONDS)
        yield Pod(cluster, found)
    finally:
        print(cluster.kubectl("get", "events", where))  # pytest shows it after a failure
        cluster.kubectl("delete", where, "-f-", input=manifest)
        wait_for(lambda: not pods(), PATIENCE_SECONDS)


@pytest.mark.parametrize(("example", "sidecar_can_open"), [("dra", 2), ("device-plugin", 8)])
def test_a_sidecar_reports_its_pods_latencies_and_only_its_gpus(
    cluster, guest, example, sidecar_can_open
):
    manifest = (DEPLOY / "kubernetes" / f"sidecar-{example}.yaml").read_text()
    manifest = manifest.replace(f"image: {images.NAME}", f"image: localhost/{images.NAME}")
    manifest = manifest.replace("count: 1", "count: 2").replace("/gpu: 1", "/gpu: 2")
    with ready_pod(cluster, manifest) as pod:
        applications = set(pod.exec("application", "python", "-c", LIST_GPUS).split())
        assert len(applications) == 2
        assert len(pod.exec("accelscope", "python", "-c", LIST_GPUS).split()) == sidecar_can_open
        scrape = guest.scrape_when(
            f"http://{pod.address}",
            lambda scrape: scrape.get("infer_seconds_count") and len(sampled_gpus(scrape)) >= 2,
        )
        assert {sample.labels["uuid"] for sample in scrape.all("device_up")} == applications
        assert not scrape.all("source_up", source="host")
        assert pod.restarts == 0


def test_the_daemonset_reads_every_gpu_and_passes_its_probes_behind_tls(cluster, guest):
    files = web_config("/etc/accelscope-web").items()
    literals = (f"--from-literal={name}={text}" for name, text in files)
    cluster.kubectl("create", "secret", "generic", "web", "--namespace=restricted", *literals)
    values = {"webConfig": {"secretName": "web", "tls": True}, "statsd": {"enabled": True}}
    with ready_pod(cluster, render(values, namespace="restricted")) as pod:
        url, login = f"https://{pod.address}", f"--insecure --user {USER}:{PASSWORD}"
        assert guest.run(f"curl -sko /dev/null -w '%{{http_code}}' {url}/metrics") == "401"
        guest.run(f"echo 'jobs:3|c' > /dev/udp/{pod.address.partition(':')[0]}/9125")
        scrape = guest.scrape_when(
            url, lambda scrape: len(sampled_gpus(scrape)) == 8 and scrape.all("jobs_total"), login
        )
        assert scrape.get("source_up", source="host") == 1
        assert lacks_kernel_log(scrape)
        pod.exec("accelscope", "accelscope", "pause")
        guest.scrape_when(url, lambda scrape: paused_gpus(scrape) == 8, login)
        assert pod.restarts == 0


def test_the_kernel_log_and_the_nodes_network_can_be_switched_on(cluster, guest):
    values = {"kernelLog": {"enabled": True}, "hostNetwork": True}
    with ready_pod(cluster, render(values, namespace="privileged"), "privileged"):
        scrape = guest.scrape_when("http://127.0.0.1:10090", lambda s: len(sampled_gpus(s)) == 8)
        assert not lacks_kernel_log(scrape)


def test_rapl_can_be_switched_on_without_any_capability(cluster, guest):
    manifest = render({"rapl": {"enabled": True}}, namespace="privileged")
    with made_up_rapl(guest), ready_pod(cluster, manifest, "privileged") as pod:
        guest.scrape_when(f"http://{pod.address}", has_rapl)
        assert "CapEff:\t0000000000000000" in pod.exec("accelscope", "cat", "/proc/1/status")
