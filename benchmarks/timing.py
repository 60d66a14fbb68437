"""Times rivals in turns, so that a noisy machine slows them all alike."""

import platform
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def best_seconds(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 9, round_seconds: float = 0.02
) -> dict[str, float]:
    """Each rival's shortest time for one call."""
    repeats = {}
    for name, call in rivals.items():
        call()
        repeats[name] = max(1, int(round_seconds / _seconds(call, 1)))
    best = dict.fromkeys(rivals, float("inf"))
    for _ in range(rounds):
        for name, call in rivals.items():
            best[name] = min(best[name], _seconds(call, repeats[name]))
    return best


def _seconds(call: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def table(headings: list[str], rows: list[list[str]]) -> str:
    """A Markdown table, with figures to the right."""
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)], *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    cpu = f"{len(models)} x {models[0]}" if models else platform.machine()
    return f"{cpu}, Python {platform.python_version()}"


def three_digits(figure: float) -> str:
    return f"{float(f'{figure:.3g}'):,g}"
