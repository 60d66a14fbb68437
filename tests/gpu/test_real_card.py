"""A real card under load, against nvidia-smi: `pytest -m gpu`. No setting of the card changes."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu import load
from tests.gpu.comparison import QUERY, disagreements, number, rows
from tests.support.commands import accelscope, running

pytestmark = pytest.mark.gpu


def nvidia_smi(uuid, fields=QUERY):
    command = ["nvidia-smi", f"--id={uuid}", f"--query-gpu={','.join(fields)}", "--format=csv"]
    (row,) = rows(subprocess.check_output(command, text=True, timeout=60))
    return row


def covered_seconds(scrape):
    return 0.02 * (scrape.get("device_power_samples_watts_count") or 0)


@pytest.fixture(scope="module")
def card():
    """The UUID of the first CUDA device, which is busy until the tests end."""
    if shutil.which("nvidia-smi") is None:
        pytest.skip("no NVIDIA card: nvidia-smi is not installed")
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    if "UUID: GPU-" not in listing.stdout:
        pytest.skip(f"no NVIDIA card: {(listing.stdout + listing.stderr).strip()}")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, load.__file__], **pipes) as process:
        uuid = process.stdout.readline().strip()
        assert uuid, "the load did not start"
        yield uuid
        assert process.poll() is None, "the load ended early"


@pytest.fixture(scope="module")
def agent(card):
    with running(f"--devices.include={card}", env={"ACCELSCOPE_NVML_SLOW_INTERVAL": "1s"}) as agent:
        agent.scrape_when(lambda scrape: covered_seconds(scrape) >= 5)  # the averages have settled
        yield agent


def test_identity_and_gauges_agree_with_nvidia_smi(card, agent):
    before, start = nvidia_smi(card), covered_seconds(agent.scrape())
    scrape = agent.scrape_when(lambda scrape: covered_seconds(scrape) > start + 2.5)
    assert disagreements(before, scrape, nvidia_smi(card)) == {}
    assert scrape.get("device_rejected_readings_total") == 0


def test_the_load_shows_as_utilization(card, agent):
    if number(nvidia_smi(card)["utilization.gpu"]) is None:
        pytest.skip("the card gives no utilization, as under MIG")
    scrape = agent.scrape()
    assert scrape.get("device_utilization_ratio") > 0.8
    assert max(scrape.buckets("device_utilization_samples_ratio")) > 0.8


def test_the_power_histogram_covers_the_time_and_matches_the_energy_counter(agent):
    first = agent.scrape()
    if first.get("device_energy_joules_total") is None:
        pytest.skip("the card has no energy counter")
    last = agent.scrape_when(lambda s: covered_seconds(s) >= covered_seconds(first) + 20, 60)

    def rise(name):
        return last.get(name) - first.get(name)

    assert rise("device_power_missed_seconds_total") == 0
    # Wider than against the fake: a real sensor's samples do not cover all of the time.
    assert 0.02 * rise("device_power_samples_watts_sum") == pytest.approx(
        rise("device_energy_joules_total"), rel=0.05
    )


def test_gpm_shows_the_load_on_hopper_and_newer_and_is_absent_before(card, agent):
    row = nvidia_smi(card)
    if number(row["utilization.gpu"]) is None:
        pytest.skip("under MIG, the load shows on an instance")
    (device,) = agent.snapshot()["devices"]
    fields = {"tensor_core_utilization", "bandwidth_utilization"}
    if number(row["compute_cap"]) < 9:
        assert fields <= set(device["missing"])
    elif "GeForce" in row["name"] and fields <= set(device["missing"]):
        pytest.skip(f"this GeForce gives no GPM: {device['missing']}")
    else:
        assert not fields & set(device["missing"]), device["missing"]
        assert min(device["state"][field] for field in fields) > 1
        scrape = agent.scrape()
        assert scrape.get("device_sm_utilization_ratio") > 0.5
        assert scrape.get("device_sm_occupancy_ratio") > 0.1
        assert scrape.get("device_pcie_receive_bytes_total") > 0


def diagnosed(card):
    """What `doctor` gives for each signal: for a counter, the driver's own total."""
    result = accelscope("doctor", "--json", f"--devices.include={card}")
    (device,) = json.loads(result.stdout)["devices"]
    assert device["status"] == "ok", device["problem"]
    return device["signals"]


def test_no_signal_is_missing_for_a_cause_that_points_at_the_agent(card):
    causes = {"impossible", "driver_error", "stale", "other", "no_value"}
    problems = [(each["signal"], each["problem"]) for each in diagnosed(card) if each["problem"]]
    assert [each for each in problems if each[1]["reason"] in causes] == []


def test_the_time_at_the_power_cap_is_nvidia_smis_in_seconds(card):
    field = "clocks_event_reasons_counters.sw_power_cap"
    if field not in subprocess.check_output(["nvidia-smi", "--help-query-gpu"], text=True):
        pytest.skip("this nvidia-smi does not give the time")
    before, signals, after = nvidia_smi(card, [field]), diagnosed(card), nvidia_smi(card, [field])
    if not number(after[field]):
        pytest.skip("the card has never been at its power cap")
    wanted = "device_throttled_seconds_total", {"reason": "sw_power_cap"}
    (seconds,) = (each["value"] for each in signals if (each["signal"], each["labels"]) == wanted)
    assert number(before[field]) - 1 <= seconds * 1e6 <= number(after[field]) + 1


def test_as_many_nvlinks_are_up_as_nvidia_smi_gives_a_speed_for(card, agent):
    command = ["nvidia-smi", "nvlink", "--status", "-i", card]
    listing = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    up = len(re.findall(r"Link \d+: [\d.]+ GB/s", listing))
    assert (agent.scrape().get("device_nvlink_links_up") or 0) == up


def test_xid_events_can_be_registered_for(agent):
    assert agent.scrape().get("device_xid_errors_total", xid=79) == 0


def test_a_pause_leaves_no_device_node_open(agent):
    def nodes():
        pids = [agent.process.pid, *(child.pid for child in agent.children())]
        files = (str(fd.resolve()) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir())
        return [name for name in files if name.startswith(("/dev/nvidia", "/dev/dxg"))]

    assert nodes()
    assert agent.control("pause").returncode == 0
    assert nodes() == []
    assert agent.control("resume").returncode == 0
    agent.scrape_when(lambda scrape: scrape.get("device_up") == 1)
