import dataclasses
import inspect
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

import accelscope
from tests.fake_nvml import H100
from tests.support.commands import http_get
from tests.support.scrape import Scrape
from tests.support.waiting import wait_for

DEMO = {"demo": True}


def listening():
    return [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]


def test_a_one_off_snapshot_has_frozen_states():
    state = accelscope.snapshot(DEMO).devices[0].state
    assert isinstance(state, accelscope.HardwareUtilizationState)
    assert None not in dataclasses.astuple(state)
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.temperature = 0


def test_an_agent_leaves_its_program_as_it_found_it():
    handlers = [signal.getsignal(each) for each in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD)]
    threads, sockets = set(threading.enumerate()), listening()
    with accelscope.Agent() as agent:
        assert agent.snapshot().host.state.memory_utilization > 0
        assert (agent.url, listening()) == (None, sockets)
        for number, handler in zip(
            (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD), handlers, strict=True
        ):
            assert signal.getsignal(number) == handler
    wait_for(lambda: set(threading.enumerate()) <= threads)
    assert not [each for each in psutil.Process().children() if "nvml" in " ".join(each.cmdline())]


def test_the_collector_joins_a_registry_and_is_safe_from_any_thread():
    registry = CollectorRegistry(auto_describe=True)
    ProcessCollector(registry=registry)
    with accelscope.Agent(DEMO) as agent, ThreadPoolExecutor(4) as pool:
        agent.snapshot()
        registry.register(agent.collector)
        for text in pool.map(generate_latest, [registry] * 8):
            scrape = Scrape.of_text(text.decode())
            assert len(scrape.all("device_power_watts")) == 8
            assert len(scrape.all("process_cpu_seconds_total")) == 1
    assert b"accelscope_" not in generate_latest(registry)


def test_it_listens_where_a_config_file_says(tmp_path):
    (tmp_path / "config.yaml").write_text("demo: true\nweb:\n  listen_address: 127.0.0.1:0\n")
    with accelscope.Agent(tmp_path / "config.yaml") as agent:
        assert b"accelscope_build_info" in http_get(f"{agent.url}/metrics")[1]


def test_a_bad_config_is_refused_when_the_agent_is_made():
    with pytest.raises(accelscope.ConfigError, match="the nearest is interval"):
        accelscope.Agent({"intervall": "1s"})


def test_a_port_in_use_is_raised_by_start_and_a_later_start_works():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        agent = accelscope.Agent(
            {**DEMO, "web.listen_address": "{}:{}".format(*taken.getsockname())}
        )
        with pytest.raises(OSError, match="already in use"):
            agent.start()
    with agent:
        assert len(agent.snapshot().devices) == 8


def test_a_stopped_agent_says_so():
    with pytest.raises(RuntimeError, match="not running"):
        accelscope.Agent(DEMO).snapshot()


def test_importing_the_package_loads_no_dependency():
    code = "import sys, accelscope; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "accelscope" in loaded
    assert not {"numpy", "aiohttp", "pynvml", "yaml", "psutil"} & set(loaded)


def test_every_public_name_exists():
    assert all(getattr(accelscope, name) is not None for name in accelscope.__all__)


def program_output(code):
    result = subprocess.run(
        [sys.executable, "-c", inspect.cleandoc(code)], capture_output=True, text=True, timeout=60
    )
    assert "Traceback" not in result.stderr
    return result.stdout.split()


def test_a_signal_handler_may_stop_it_in_the_middle_of_a_snapshot():
    code = """
        import accelscope, signal
        for _ in range(10):
            with accelscope.Agent({"demo": True}) as agent:
                signal.signal(signal.SIGALRM, lambda *_: agent.stop())
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                try:
                    while True:
                        agent.snapshot()
                except RuntimeError:
                    print("stopped")
    """
    assert program_output(code) == ["stopped"] * 10


def test_a_forked_child_can_run_its_own_and_does_not_keep_the_port():
    code = """
        import accelscope, os, sys
        from tests.support.commands import http_get
        with accelscope.Agent({"demo": True, "web.listen_address": "127.0.0.1:0"}) as agent:
            address, (wait, go) = agent.url.removeprefix("http://"), os.pipe()
            if os.fork() == 0:
                os.read(wait, 1)
                with agent:
                    print(len(agent.snapshot().devices), flush=True)
                os._exit(0)
        try:
            with accelscope.Agent({"demo": True, "web.listen_address": address}) as again:
                print(http_get(f"{again.url}/-/ready")[1].decode(), flush=True)
        finally:
            os.write(go, b".")
            os.wait()
    """
    assert program_output(code) == ["OK", "8"]


def test_the_driver_is_released_in_order_while_a_forked_child_lives(fake_nvml, monkeypatch):
    fake_nvml.add(H100)
    for name, value in fake_nvml.env.items():
        monkeypatch.setenv(name, value)
    code = """
        import accelscope, multiprocessing, time
        with accelscope.Agent() as agent:
            print(len(agent.snapshot().devices), flush=True)
            context = multiprocessing.get_context("fork")
            context.Process(target=time.sleep, args=[60], daemon=True).start()
    """
    assert program_output(code) == ["1"]
    assert fake_nvml.calls("nvmlShutdown") == 1
