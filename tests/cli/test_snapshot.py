import json
import signal
import subprocess
from functools import partial

from tests.support.commands import COMMAND, accelscope


def test_the_table_has_each_gpu_and_the_host_and_says_what_is_simulated():
    lines = accelscope("snapshot", "--demo", "--devices.exclude=1,2").stdout.splitlines()
    states = lines[: next(n for n, line in enumerate(lines) if line.startswith("host"))]
    assert [line.split()[1] for line in states if line.startswith("gpu ")] == list("034567")
    assert any(line.startswith("host") for line in lines)
    assert "The accelerators are simulated." in map(str.strip, lines)


def test_json_gives_a_reason_for_each_field_that_is_null():
    host = json.loads(accelscope("snapshot", "--demo", "--json").stdout)["host"]
    assert {name for name, value in host["state"].items() if value is None} == set(host["missing"])
    assert "gpu_utilization" in host["missing"]


def test_watch_prints_a_line_each_interval_until_interrupted():
    arguments = [*COMMAND, "snapshot", "--demo", "--json", "--watch", "--interval=100ms"]
    # A script's background job ignores SIGINT, and so would its children.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        times = [json.loads(process.stdout.readline())["timestamp"] for _ in range(3)]
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=20)
    assert times == sorted(set(times))
    assert process.returncode == 0
