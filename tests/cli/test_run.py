import json
import signal
import socket

import pytest

from tests.support.commands import accelscope, running


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_signal_ends_it_cleanly_despite_open_connections(number):
    with running("--demo") as agent:
        host, port = agent.url.removeprefix("http://").split(":")
        with socket.create_connection((host, int(port))) as slow:
            slow.sendall(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n" * 200)
            agent.scrape()
            agent.process.send_signal(number)
            assert agent.process.wait(10) == 0
        assert "Traceback" not in agent.log


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = accelscope("run", "--web.listen-address", address)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert f"{address} (web.listen_address): Address already in use" in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--intervall=1s"], "--interval"),
        (["--interval=soon"], "such as 1s or 500ms"),
        (["--demo", "--replay=x.csv"], "choose one"),
        (["--replay=no-such.csv"], "No such file"),
        (["--web.listen-address="], "nothing would be served"),
        (["--demo.kind=tpu"], "goes with --demo"),
        (["--path.sysfs=/no/such"], "not a directory"),
    ],
)
def test_a_usage_error_exits_2_with_one_line(arguments, cause):
    result = accelscope("run", "--web.listen-address=127.0.0.1:0", *arguments)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert cause in line


def test_json_logs_are_one_object_a_line():
    with running("--demo", "--log.format=json") as agent:
        agent.scrape_when(lambda scrape: scrape.all("device_up"))
        events = [json.loads(line) for line in agent.log.splitlines()]
    assert {"INFO", "WARN"} <= {event["level"] for event in events}
