"""Prints the tables of docs/performance.md on overhead."""

import argparse
import shutil
import socket
import statistics
import tempfile
from contextlib import ExitStack
from importlib.metadata import version

from benchmarks.overhead import costs
from benchmarks.overhead.rivals import OURS, PEER, busy_node, started
from benchmarks.overhead.soak import soak
from benchmarks.overhead.step_time import slowdowns
from benchmarks.timing import machine, table, three_digits

_WARM_UP_HOURS = 2
_MEMORY = {
    "main": "The main process's own",
    "children": "The NVML child's own",
    "numpy": "NumPy's libraries",
    "files": "Python and the other libraries",
}


def _row(name: str, first: float, second: float, ratio: float, target: str = "") -> list[str]:
    return [name, three_digits(first), three_digits(second), f"{ratio:.2f}", target]


def _start_seconds(name: str, driver) -> float:
    def once() -> float:
        with started(name, driver) as exporter:
            return exporter.start_seconds

    return statistics.median(once() for _ in range(5))


def beside_peer(options: argparse.Namespace) -> None:
    with busy_node(8) as driver:
        starts = [_start_seconds(name, driver) for name in (OURS, PEER)]
        with started(OURS, driver) as ours, started(PEER, driver) as peer:
            both = costs.measure([ours, peer], options.scrapes)
    figures = [
        ("CPU, % of a core", [sum(it.cpu_percent) for it in both], "ratio at most 0.5"),
        (
            "PSS if no other program shares a library, MiB",
            [it.memory_mib.total() for it in both],
            "at most 80",
        ),
        ("PSS here, MiB", [it.pss_mib for it in both], ""),
        ("Series", [it.series for it in both], ""),
        ("An uncached scrape, ms", [1e3 * it.scrape_seconds for it in both], ""),
        (
            "The same, µs a series",
            [1e6 * it.scrape_seconds / it.series for it in both],
            "ratio at most 1",
        ),
        ("Start to the first full scrape, s", starts, "under 2"),
    ]
    rows = [_row(name, a, b, a / b, target) for name, (a, b), target in figures]
    print(table(["8 fake H100s", OURS, f"{PEER} {version(PEER)}", "Ratio", "Target"], rows))
    memory = [[text, f"{both[0].memory_mib[key]:.1f}"] for key, text in _MEMORY.items()]
    print(table(["Where our memory goes", "MiB"], memory))
    print(
        "CPU of the main process and the child, %:", *map(three_digits, both[0].cpu_percent), "\n"
    )


def _send_series(path: str, count: int) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        for number in range(count):
            link.sendto(f"jobs_{number // 10}:1|c|#queue:{number}".encode(), path)


def scale(options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        nodes = [stack.enter_context(busy_node(gpus)) for gpus in (8, 80)]
        agents = [stack.enter_context(started(OURS, driver)) for driver in nodes]
        by_gpus = costs.measure(agents, options.scrapes)
    with ExitStack() as stack, tempfile.TemporaryDirectory() as folder:
        driver, agents = stack.enter_context(busy_node(1)), []
        for count in 1_000, 10_000:
            flag = f"--statsd.listen-unixgram={folder}/{count}"
            agents.append(stack.enter_context(started(OURS, driver, flag)))
            _send_series(f"{folder}/{count}", count)
        by_series = costs.measure(agents, options.scrapes)
    rows = []
    for name, pair in ("8 and 80 GPUs", by_gpus), ("1,000 and 10,000 StatsD series", by_series):
        for what, (few, many) in {
            "series in all": [it.series for it in pair],
            "CPU, %": [sum(it.cpu_percent) for it in pair],
            "memory, MiB": [it.memory_mib.total() for it in pair],
            "a scrape, ms": [1e3 * it.scrape_seconds for it in pair],
        }.items():
            rows.append(_row(f"{name}: {what}", few, many, many / few)[:-1])
    print(table(["Ten times as many", "Few", "Many", "Ratio, at most 10"], rows))


def long_run(options: argparse.Namespace) -> None:
    rows = []
    for part, by_hour in soak(_WARM_UP_HOURS + 24 * options.days).items():
        warm = by_hour[_WARM_UP_HOURS - 1 :]
        rows.append([part, *(f"{mib:.2f}" for mib in (warm[0], warm[-1], max(warm) - min(warm)))])
    print(table([f"{options.days} days of ticks, MiB", "Warm", "End", "Range, at most 2"], rows))


def on_a_gpu(_: argparse.Namespace) -> None:
    if shutil.which("nvidia-smi") is None:
        print("A workload's step time is not measured: this machine has no NVIDIA driver.")
    else:
        percents = ", ".join(f"{100 * (each - 1):+.2f}%" for each in slowdowns())
        print(
            f"A workload's step time with the agent, in each turn: {percents}. Target: under 0.5%."
        )


PARTS = {"peer": beside_peer, "scale": scale, "soak": long_run, "gpu": on_a_gpu}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead")
    parser.add_argument("--only", choices=PARTS, action="append", help="run this part")
    parser.add_argument("--scrapes", type=int, default=8, help="how many, 15 s apart")
    parser.add_argument("--days", type=int, default=7, help="the soak's length")
    given = parser.parse_args()
    print(machine(), "\n")
    for name in given.only or PARTS:
        PARTS[name](given)
