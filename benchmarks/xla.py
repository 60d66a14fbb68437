"""Reading XLA traces, beside xprof. Run as `python -m benchmarks.xla`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from accelscope.proto import message_class
from benchmarks.timing import machine, table, three_digits

DATA = Path(os.environ.get("TEST_DATA_DIR", Path(__file__).resolve().parents[2] / "shared/data"))
RECORDED = (
    "tpu_inference_2",
    "mi300_jax_conv",
    "mi300_jax_elementwise",
    "mi300_jax_gemm",
    "cpu_transformer",
    "cpu_scan",
)
GROWN = {"TPU": "tpu_inference_2", "GPU": "mi300_jax_conv", "CPU": "cpu_transformer"}
MEGABYTES = (10, 30, 100)
# Without these, xprof looks for a cloud's metadata service.
LOCAL = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "NO_GCE_CHECK": "true"}


def ours() -> Callable[[str], float]:
    from accelscope import load_profile

    def read(path: str) -> float:
        profile = load_profile(path)
        profile.encode()
        return profile.busy_seconds or 0.0

    return read


def xprof() -> Callable[[str], float]:
    from xprof.convert.raw_to_tool_data import xspace_to_tool_data

    def read(path: str) -> float:
        options = {"group_by": "category", "use_saved_result": False}
        root = json.loads(xspace_to_tool_data([path], "op_profile", options)[0])
        return root.get("byCategoryExcludeIdle", {}).get("metrics", {}).get("rawTime", 0) / 1e12

    return read


def resident_mb(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def measure_here(reader: str, path: str, calls: int) -> None:
    """The least CPU time of a call, and the memory that the calls add to the imports'."""
    read, seconds = {"ours": ours, "xprof": xprof}[reader](), []
    before = resident_mb("VmRSS")
    for _ in range(calls):
        start = time.process_time()
        busy = read(path)
        seconds.append(time.process_time() - start)
    print(json.dumps({"seconds": min(seconds), "mb": resident_mb("VmHWM") - before, "busy": busy}))


def measure(path: Path, rounds: int, calls: int) -> list[dict[str, float]]:
    """Ours and xprof's best, in turns, each time in a new process."""
    results: dict[str, list[dict[str, float]]] = {"ours": [], "xprof": []}
    for _ in range(rounds):
        for reader, found in results.items():
            command = [sys.executable, "-m", "benchmarks.xla", reader, str(path), str(calls)]
            done = subprocess.run(command, env=os.environ | LOCAL, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(f"{reader} failed on {path.name}: {done.stderr[-500:]}")
            found.append(json.loads(done.stdout))
    mine, theirs = (min(found, key=lambda each: each["seconds"]) for found in results.values())
    if theirs["busy"] and abs(mine["busy"] / theirs["busy"] - 1) > 1e-9:
        raise SystemExit(f"the busy times of {path.name} differ: {mine} and {theirs}")
    return [mine, theirs]


def grow(source: Path, target: Path, size_bytes: int) -> None:
    """A longer capture of the same job: the lines that we decode, again and again.

    A real trace of this size has host threads too, which we skip and xprof does not.
    """
    space = message_class("accelscope.xplane.Space").FromString(source.read_bytes())
    line_class = message_class("accelscope.xplane.Line")
    planes = [plane for plane in space.planes if plane.name.startswith(b"/device:")]
    planes = planes or [plane for plane in space.planes if plane.name == b"/host:CPU"]
    period_ps = max(
        event.offset_ps + event.duration_ps
        for plane in planes
        for line in plane.lines
        for event in line_class.FromString(line).events
    )
    once = sum(len(line) for plane in planes for line in plane.lines)
    copies = 1 + (size_bytes - space.ByteSize()) // once
    for plane in planes:
        names = {key: each.name for key, each in plane.stat_metadata.items()}
        steps = {b"device_offset_ps": period_ps, b"_p": 1 << 40, b"_c": 1 << 40, b"run_id": 1 << 32}
        for place, encoded in enumerate(plane.lines):
            line, parts = line_class.FromString(encoded), []
            events = list(line.events)
            moving = [
                (stat, stat.WhichOneof("value"), steps[names[stat.metadata_id]])
                for event in events
                for stat in event.stats
                if names[stat.metadata_id] in steps
            ]
            for _ in range(copies):
                parts.append(line.SerializeToString())  # one message after another adds its events
                for event in events:
                    event.offset_ps += period_ps
                for stat, field, step in moving:
                    setattr(stat, field, getattr(stat, field) + step)
            plane.lines[place] = b"".join(parts)
    target.write_bytes(space.SerializeToString())


def main() -> None:
    if not (DATA / "xla").is_dir():
        raise SystemExit("the recorded traces are missing: see docs/development.md")
    print(f"{machine()}, protobuf {version('protobuf')}, xprof {version('xprof')}\n")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "host.xplane.pb"  # a copy, since xprof writes beside its input
        rows = []
        for name in RECORDED:
            shutil.copyfile(DATA / "xla" / f"{name}.xplane.pb", path)
            mine, theirs = (each["seconds"] * 1e3 for each in measure(path, rounds=3, calls=5))
            figures = map(three_digits, (path.stat().st_size / 1e6, mine, theirs))
            rows.append([f"`{name}`", *figures, f"{theirs / mine:.1f}x"])
        print(table(["Recorded", "MB", "**Ours**, ms", "xprof, ms", "Speed"], rows), flush=True)
        rows = []
        for kind, name in GROWN.items():
            for megabytes in MEGABYTES:
                grow(DATA / "xla" / f"{name}.xplane.pb", path, megabytes * 10**6)
                size = path.stat().st_size / 1e6
                mine, theirs = measure(path, rounds=2, calls=1)
                times = (each["seconds"] * 1e3 / size for each in (mine, theirs))
                memories = (each["mb"] / size for each in (mine, theirs))
                speed = f"{theirs['seconds'] / mine['seconds']:.1f}x"
                figures = [*map(three_digits, times), speed, *map(three_digits, memories)]
                rows.append([kind, f"{size:.0f}", *figures])
        headings = ["Grown", "MB", "**Ours**, ms a MB", "xprof", "Speed"]
        print(table([*headings, "**Ours**, MB a MB", "xprof"], rows))


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_here(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        main()
