"""One agent on the fake driver, a made-up /proc and a kubelet, with a GPU for each test.

A number such as dcgm-exporter#307 names the report of a peer's user that the test guards against.
"""

import json
import os
import time
from types import SimpleNamespace

import pynvml
import pytest

from tests.fake_nvml import GEFORCE, H100, Process, Slice, steady
from tests.fake_nvml.cards import MIB
from tests.support.commands import accelscope, http_get, running
from tests.workloads.kubelet import FakeKubelet
from tests.workloads.node import CONTAINERD, SLURM, Node

ENERGY, HOLDS = "workload_energy_joules_total", "workload_allocation_info"
MEMORY, REST = "workload_memory_used_bytes", "device_unattributed_energy_joules_total"
SHARES = {"big": 60, "medium": 30, "small": 10}
CASES = (
    *("shared", "unrequested", "gke", "dra", "idle", "mig"),
    *("job", "mapped", "desktop", "wsl", "unlisted", "changing", "slinky"),
)
OWNER_LABELS = {"namespace", "pod", "container", "slurm_job", "unit"}


def fill(gpus, node, kubelet, jobs):
    for replica, name in enumerate(SHARES):
        replica_id = f"{gpus.shared.uuid}::{replica}"
        kubelet.give("serving", name, replica_id, resource="nvidia.com/gpu.shared")
    gpus.shared.run(*(Process(node.pod("serving", n), p, 100 * p) for n, p in SHARES.items()))
    gpus.unrequested.run(Process(node.pod("lab", "sneaky"), 50))
    kubelet.give("gke", "by-name", f"nvidia{gpus.gke.get('minor'):.0f}/vgpu1")
    kubelet.claim("dra", "by-claim", f"gpu-{gpus.dra.get('minor'):.0f}")
    kubelet.give("lab", "notebook", gpus.idle.uuid)
    gpus.mig.slice(Slice(2, "3g.40gb", 40_000, 9, 1.0), Slice(5, "1g.10gb", 10_000, 9, 0.5))
    kubelet.give("mig", "large", gpus.mig.mig_uuids[0], resource="nvidia.com/mig-3g.40gb")
    gpus.mig.run(Process(node.pod("mig", "tiny"), 0, 700, gpu_instance=5))
    gpus.mig.set(utilization=100)
    gpus.job.run(Process(node.job(48211), 99))
    (jobs / str(gpus.mapped.index)).write_text("501\n")
    (jobs / gpus.mapped.uuid).write_text("502\n")
    xorg = node.start("0::/system.slice/gdm.service", "Xorg")
    ollama = node.start("0::/system.slice/ollama.service", 'oll"\x1b[2Jama')
    both = Process(ollama, 30, 4000), Process(ollama, 0, 4000, kind="graphics")
    gpus.desktop.run(Process(xorg, 10, 200, kind="graphics"), *both)
    gpus.wsl.run(Process(node.start("0::/system.slice/wsl.service"), 20, None))
    gpus.unlisted.fail("nvmlDeviceGetComputeRunningProcesses_v3", pynvml.NVML_ERROR_NO_PERMISSION)
    kubelet.give("lab", "unseen", gpus.unlisted.uuid)
    kubelet.give("slurm", "worker", gpus.slinky.uuid)


@pytest.fixture(scope="module")
def it(new_fake_nvml, tmp_path_factory):
    driver, folder = new_fake_nvml(), tmp_path_factory.mktemp("node")
    gpus = SimpleNamespace()
    for index, name in enumerate(CASES):
        card = GEFORCE if name in ("desktop", "wsl") else H100
        # No GPU's minor number is its index: jobstats#34.
        setattr(gpus, name, gpu := driver.add(card, steady(400), minor=(index + 1) % len(CASES)))
        gpu.run()
    node = Node(folder, driver.kernel.sysfs)
    (folder / "jobs").mkdir()
    with FakeKubelet() as kubelet:
        fill(gpus, node, kubelet, folder / "jobs")
        env = driver.env | node.env | kubelet.env
        with running(f"--workloads.job-mapping-dir={folder}/jobs", env=env) as agent:
            scrape = agent.scrape_when(lambda scrape: (scrape.get(ENERGY, pod="big") or 0) > 700)
            yield SimpleNamespace(gpus=gpus, node=node, agent=agent, scrape=scrape, env=env)


def of(it, gpu, name, label="pod"):
    return it.scrape.by(label, name, uuid=gpu.uuid)


def test_three_pods_that_time_slice_a_gpu_get_60_30_and_10_percent(it):
    """dcgm-exporter#582 and #587: each sharer was given the whole device's figures."""
    gpu = it.gpus.shared
    total = it.scrape.get("device_energy_joules_total", uuid=gpu.uuid)
    for name, whole in (ENERGY, total), ("workload_busy_seconds_total", None):
        found = of(it, gpu, name)
        percents = {pod: 100 * part / (whole or sum(found.values())) for pod, part in found.items()}
        assert percents == pytest.approx(SHARES)
    assert it.scrape.get(REST, uuid=gpu.uuid) == pytest.approx(0, abs=1e-6)
    assert of(it, gpu, MEMORY) == {pod: 100 * percent * MIB for pod, percent in SHARES.items()}


def test_each_replica_of_a_renamed_resource_has_its_allocation(it):
    """dcgm-exporter#307 and #151."""
    found = it.scrape.by("pod", HOLDS, uuid=it.gpus.shared.uuid, origin="kubelet")
    assert found == dict.fromkeys(SHARES, 1)


def test_a_pod_that_requested_no_gpu_is_named(it):
    """dcgm-exporter#138."""
    labels = {"namespace": "lab", "pod": "sneaky", "container": "main", "origin": "process"}
    assert it.scrape.get(HOLDS, uuid=it.gpus.unrequested.uuid, **labels) == 1


def test_device_names_go_by_minor_number_and_need_no_flag(it):
    """dcgm-exporter#342."""
    assert of(it, it.gpus.gke, HOLDS) == {"by-name": 1}
    assert of(it, it.gpus.dra, HOLDS) == {"by-claim": 1}


def test_only_a_few_series_name_a_pod_or_a_job(it):
    """dcgm-exporter#340 and soperator#2923."""
    named = [each for each in it.scrape.samples if OWNER_LABELS & each.labels.keys()]
    assert all(each.name.startswith("accelscope_workload_") for each in named)
    assert sum(each.labels["slurm_job"] == "48211" for each in named) == 5


def test_on_each_gpu_the_parts_add_up(it):
    for gpu in vars(it.gpus).values():
        names = ENERGY, REST, "device_deferred_energy_joules"
        parts = sum(each.value for name in names for each in it.scrape.all(name, uuid=gpu.uuid))
        assert (
            0 < parts == pytest.approx(it.scrape.get("device_energy_joules_total", uuid=gpu.uuid))
        )


def test_an_idle_allocation_shows_and_pays(it):
    gpu = it.gpus.idle
    assert of(it, gpu, "workload_busy_seconds_total") == of(it, gpu, MEMORY) == {"notebook": 0}
    assert of(it, gpu, ENERGY)["notebook"] > 0
    assert of(it, gpu, "workload_allocated_seconds_total")["notebook"] > 1


def test_mig_instances_go_to_their_pods(it):
    held = it.scrape.all("workload_mig_allocation_info")
    assert {s.labels["pod"]: s.labels["gpu_instance"] for s in held} == {"large": "2", "tiny": "5"}
    joules = of(it, it.gpus.mig, ENERGY)
    assert joules["large"] / joules["tiny"] == pytest.approx(3 * 1.0 / (1 * 0.5))
    assert of(it, it.gpus.mig, MEMORY) == {"large": 0, "tiny": 700 * MIB}


def test_a_job_is_charged_for_its_own_gpu_with_no_prolog(it):
    """jobstats#34."""
    assert it.scrape.by("uuid", HOLDS, slurm_job=48211, origin="slurm") == {it.gpus.job.uuid: 1}
    assert it.scrape.get("device_minor_number", index=it.gpus.job.index) == 7


def test_job_files_may_be_named_by_index_or_by_uuid(it):
    """slurm-operator#112."""
    assert of(it, it.gpus.mapped, HOLDS, "slurm_job") == {"501": 1, "502": 1}


def test_a_process_that_draws_and_computes_counts_once(it):
    memory = of(it, it.gpus.desktop, MEMORY, "unit")
    assert memory == {"gdm.service": 200 * MIB, "ollama.service": 4000 * MIB}


def test_memory_that_the_driver_does_not_know_is_absent(it):
    assert of(it, it.gpus.wsl, MEMORY, "unit") == {}
    assert of(it, it.gpus.wsl, ENERGY, "unit")["wsl.service"] > 0


def test_with_no_process_list_the_allocation_pays_and_doctor_says_what_is_lacking(it):
    assert of(it, it.gpus.unlisted, ENERGY)["unseen"] > 0
    result = accelscope("doctor", f"--devices.include={it.gpus.unlisted.index}", env=it.env)
    assert "the driver does not list the GPU's processes" in result.stdout
    assert "NVIDIA_MIG_MONITOR_DEVICES" in result.stdout


def test_a_process_that_takes_anothers_place_is_noticed(it):
    gpu, node = it.gpus.changing, it.node

    def held_by(*units):
        def is_so(scrape):
            return scrape.by("unit", HOLDS, uuid=gpu.uuid).keys() == set(units)

        return it.agent.scrape_when(is_so, 10, only=gpu.uuid)  # sooner than the slow interval

    gpu.run(Process(node.start("0::/first.service"), 50))
    held_by("first.service")
    gpu.run(Process(node.start("0::/second.service"), 50))  # with the same memory in use
    held_by("second.service")
    gpu.run()
    assert held_by().by("unit", ENERGY, uuid=gpu.uuid).keys() == {"first.service", "second.service"}


def test_a_job_in_a_pod_stays_the_one_holder_between_its_steps(it):
    gpu, node = it.gpus.slinky, it.node
    pid = node.pod("slurm", "worker", cgroup=CONTAINERD + SLURM.format(job=77))
    path = (node.proc / str(pid) / "cgroup").read_text().strip().removeprefix("0::")
    (node.sysfs / f"fs/cgroup{path}").mkdir(parents=True)

    def holders_when_memory_is(used_bytes):
        def is_so(scrape):
            return scrape.by("slurm_job", MEMORY, uuid=gpu.uuid).get("77") == used_bytes

        found = it.agent.scrape_when(is_so, only=gpu.uuid).all(HOLDS, uuid=gpu.uuid)
        return [(each.labels["pod"], each.labels["slurm_job"]) for each in found]

    gpu.run(Process(pid, 0, 100))
    assert holders_when_memory_is(100 * MIB) == [("worker", "77")]
    gpu.run()
    assert holders_when_memory_is(0) == [("worker", "77")]


@pytest.mark.parametrize("is_reused", [False, True], ids=["gone", "its PID reused"])
def test_a_graphics_process_that_ended_does_not_wait_for_the_slow_interval(
    fake_nvml, tmp_path, is_reused
):
    gpu, node = fake_nvml.add(GEFORCE), Node(tmp_path, fake_nvml.kernel.sysfs)
    game, server = node.start("0::/game.service"), Process(node.start("0::/llm.service"), 0, 700)
    gpu.run(Process(game, 0, 300, kind="graphics"), server)
    env = fake_nvml.env | node.env | {"ACCELSCOPE_NVML_SLOW_INTERVAL": "1h"}
    with running("--workloads.processes", env=env) as agent:

        def memory_when(count):
            name = "workload_process_memory_used_bytes"
            return agent.scrape_when(lambda scrape: len(scrape.all(name)) == count).by("unit", name)

        assert memory_when(2) == {"game.service": 300 * MIB, "llm.service": 700 * MIB}
        node.end(game)
        if is_reused:
            later = time.clock_gettime(time.CLOCK_BOOTTIME) + 1
            node.start("0::/cron.service", pid=game, started_at=later)
        gpu.run(server)
        assert memory_when(1) == {"llm.service": 700 * MIB}


def test_snapshot_lists_processes_as_text_and_nothing_shows_a_command_line(it):
    only = f"--devices.include={it.gpus.desktop.index}"
    table = accelscope("snapshot", only, env=it.env | {"COLUMNS": "120"}).stdout
    assert any(
        {"Xorg", "gdm.service", "10%", "200"} <= set(row.split()) for row in table.split("\n")
    )
    assert "\x1b" not in table
    text = accelscope("snapshot", "--json", only, env=it.env).stdout
    assert len(json.loads(text)["devices"][0]["processes"]) == 2
    served = (
        http_get(it.agent.url + path)[1].decode() for path in ("/metrics", "/api/v1/snapshot")
    )
    served = "".join(served)
    assert "SECRET" not in table + text + served
    assert "Xorg" not in served


def test_while_proc_blocks_owners_stay_and_a_newcomer_is_not_taken_for_the_allocation(
    fake_nvml, tmp_path
):
    gpu, node = fake_nvml.add(H100), Node(tmp_path, fake_nvml.kernel.sysfs)
    first, newcomer = Process(node.job(1), 25), Process(node.start("0::/new.service"), 75)
    (blocking := node.proc / f"{newcomer.pid}/cgroup").unlink()
    os.mkfifo(blocking)
    gpu.run(first)
    with running(env=fake_nvml.env | node.env) as agent:
        agent.scrape_when(lambda scrape: scrape.get(ENERGY, slurm_job=1))
        gpu.run(first, newcomer)
        before = agent.scrape_when(
            lambda s: s.all("device_signal_missing_info", reason="no_answer")
        )
        after = agent.scrape_when(lambda scrape: scrape.get(REST) > before.get(REST) + 100)
    rises = [after.get(name) - before.get(name) for name in (ENERGY, REST)]
    assert rises[0] / sum(rises) == pytest.approx(0.25)
