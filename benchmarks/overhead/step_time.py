"""What the agent adds to a workload's step time, on a real GPU."""

import statistics
import subprocess
import sys
import time

from benchmarks.overhead.rivals import AS_PROMETHEUS, OURS, started

_TURNS, _TURN_SECONDS = 5, 15


def slowdowns() -> list[float]:
    """For each turn with the agent, its step time over that of the turns before and after."""
    command, pipe = [sys.executable, "-m", "tests.gpu.load"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as load:
        if not load.stdout.readline():
            sys.exit("the load did not start")

        def step_seconds(meanwhile=lambda: None) -> float:
            print(file=load.stdin, flush=True)
            load.stdout.readline()
            meanwhile()
            time.sleep(_TURN_SECONDS)
            print(file=load.stdin, flush=True)
            return float(load.stdout.readline())

        step_seconds()  # until the card is warm
        alone, ratios = [step_seconds()], []
        for _ in range(_TURNS):
            with started(OURS, None) as agent:
                watched = step_seconds(lambda: agent.scrape(AS_PROMETHEUS))
            alone.append(step_seconds())
            ratios.append(watched / statistics.fmean(alone[-2:]))
    return ratios
