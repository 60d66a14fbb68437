"""The life of the process that holds the driver: retries, restarts and its end."""

import math
from contextlib import suppress

import psutil
import pynvml
import pytest

from tests.fake_nvml import EVERY_CALL, H100, steady
from tests.support.commands import running
from tests.support.waiting import wait_for

INIT = "nvmlInitWithFlags"


def is_read(scrape):
    return scrape.get("device_up") == 1


def child_of(agent):
    (child,) = agent.children()
    return child


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE  # an orphan waits for init to reap it
    return True


def test_with_no_driver_the_agent_says_so_once_and_finds_one_that_comes_later(fake_nvml):
    fake_nvml.add(H100)
    fake_nvml.uninstall()
    with running(env=fake_nvml.env) as agent:
        wait_for(lambda: "libnvidia-ml.so.1 is missing" in agent.log)
        scrape = agent.scrape_when(lambda scrape: scrape.get("source_up", source="host") == 1)
        assert scrape.get("source_up", source="nvml") == 0
        fake_nvml.install()
        scrape = agent.scrape_when(is_read)
        assert agent.log.count("No NVIDIA GPU found") == 1
    assert scrape.get("source_up", source="nvml") == 1
    assert scrape.get("driver_restarts_total") == 0


def test_retries_that_fail_alike_add_no_log_line(fake_nvml):
    fake_nvml.fail(INIT, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    with running(env=fake_nvml.env) as agent:
        wait_for(lambda: fake_nvml.calls(INIT) == 3)
        (line,) = [line for line in agent.log.splitlines() if "NVIDIA" in line]
    assert "level=INFO" in line
    assert "the NVIDIA kernel driver is not loaded" in line


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (0, "the driver lists none"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "differ in version"),
    ],
)
def test_a_driver_of_no_use_is_explained(fake_nvml, snapshot, code, reason):
    fake_nvml.fail(INIT, code)
    found = snapshot()
    assert found["devices"] == []
    assert reason in found["sources"]["nvml"]["reason"]


def test_a_killed_child_is_replaced_and_the_totals_go_on(fake_nvml):
    def seconds(scrape):
        return 0.02 * (scrape.get("device_power_samples_watts_count") or 0)

    fake_nvml.add(H100, steady(200))
    with running("--interval=100ms", env=fake_nvml.env) as agent:
        before = agent.scrape_when(lambda scrape: seconds(scrape) > 0.5)
        child_of(agent).kill()
        after = agent.scrape_when(lambda scrape: scrape.get("device_power_missed_seconds_total"))
        assert "is unavailable: the driver's process died: Killed" in agent.log
    assert is_read(after)
    assert after.get("driver_restarts_total") == 1
    assert seconds(after) >= seconds(before)
    # The driver's counter ran on while no child did, and none of that energy is lost.
    elapsed = seconds(after) + after.get("device_power_missed_seconds_total")
    assert after.get("device_energy_joules_total") / 200 == pytest.approx(elapsed, abs=0.4)


def test_after_a_crash_in_the_driver_the_new_child_is_judged_on_its_own(fake_nvml):
    gpu = fake_nvml.add(H100)
    with running("--interval=100ms", env=fake_nvml.env) as agent:
        agent.scrape_when(is_read)
        gpu.fail("nvmlDeviceGetHandleByIndex_v2", pynvml.NVML_ERROR_NO_PERMISSION)
        gpu.crash("nvmlDeviceGetSamples")
        wait_for(lambda: "cannot be opened" in agent.log)
        found = agent.snapshot()
        assert "died: Segmentation fault" in agent.log
    assert found["sources"]["nvml"] == {"up": False, "reason": "gpu 0: no permission"}
    assert found["devices"][0]["status"] == "unavailable"
    assert set(found["devices"][0]["state"].values()) == {None}


def test_sigterm_releases_the_driver_and_leaves_no_child(fake_nvml):
    fake_nvml.add(H100)
    with running(env=fake_nvml.env) as agent:
        agent.scrape_when(is_read)
        child = child_of(agent)
        agent.process.terminate()
        assert agent.process.wait(30) == 0
    assert has_ended(child)
    assert fake_nvml.calls("nvmlShutdown") == 1


@pytest.mark.parametrize("function", [INIT, "nvmlDeviceGetSamples"])
def test_sigterm_leaves_no_child_while_a_driver_call_hangs(fake_nvml, function):
    fake_nvml.add(H100)
    fake_nvml.delay(function, math.inf)
    with running(env=fake_nvml.env) as agent:
        wait_for(lambda: fake_nvml.calls(function))
        child = child_of(agent)
        agent.process.terminate()
        assert agent.process.wait(30) == 0
        assert "Traceback" not in agent.log
    assert has_ended(child)


def test_the_child_ends_when_the_agent_is_killed_even_while_a_driver_call_hangs(fake_nvml):
    gpu = fake_nvml.add(H100)
    gpu.delay(EVERY_CALL, math.inf)
    with running(env=fake_nvml.env) as agent:
        wait_for(lambda: gpu.calls(EVERY_CALL))
        child = child_of(agent)
        agent.process.kill()
        assert wait_for(lambda: has_ended(child))
