"""Starts the agent and nvitop-exporter on the same fake GPUs."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection

from tests.fake_nvml import H100, FakeDriver, Process, square

OURS, PEER = "accelscope", "nvitop-exporter"

# Left alone, it connects a socket to a private address, to guess a label.
_PEER_MAIN = """
import nvitop_exporter.cli as cli, nvitop_exporter.exporter as exporter
cli.get_ip_address = exporter.get_ip_address = lambda: "127.0.0.1"
cli.main()
"""
_POWER_SERIES = {OURS: b"\naccelscope_device_power_watts{", PEER: b"\ngpu_power_usage_W{"}
_PLAIN = {"Accept": "application/openmetrics-text;version=1.0.0", "Accept-Encoding": "identity"}
AS_PROMETHEUS = _PLAIN | {"Accept-Encoding": "gzip"}


@contextmanager
def busy_node(gpus: int) -> Iterator[FakeDriver]:
    """H100s whose power swings, each with a real process of its own."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        driver = FakeDriver(folder)
        for _ in range(gpus):
            sleeper = stack.enter_context(_ended(["sleep", "3600"]))
            driver.add(H100, square(100, 650, hertz=1)).run(Process(sleeper.pid, 95, 70_000))
        yield driver


@contextmanager
def _ended(command: list[str], env: dict[str, str] | None = None) -> Iterator[subprocess.Popen]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet) as process:
        try:
            yield process
        finally:
            process.terminate()


class Exporter:
    def __init__(self, name: str, pid: int, port: int) -> None:
        self.name, self.pid, self._port = name, pid, port
        self.start_seconds = 0.0
        """From its start to the end of the first scrape that has each GPU's power."""

    def scrape(self, headers: dict[str, str] = _PLAIN) -> bytes:
        connection = HTTPConnection("127.0.0.1", self._port, timeout=30)
        try:
            connection.request("GET", "/metrics", headers=headers)
            return connection.getresponse().read()
        finally:
            connection.close()

    def series(self) -> int:
        return sum(not line.startswith(b"#") for line in self.scrape().splitlines())

    def gpus_read(self) -> int:
        with suppress(ConnectionError):
            return self.scrape().count(_POWER_SERIES[self.name])
        return 0


@contextmanager
def started(name: str, driver: FakeDriver | None, *flags: str) -> Iterator[Exporter]:
    """With no fake driver, it reads the real one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = {
        OURS: ["-m", "accelscope", "run", f"--web.listen-address=127.0.0.1:{port}"],
        PEER: ["-c", _PEER_MAIN, "--bind-address=127.0.0.1", f"--port={port}", "--interval=1"],
    }
    own = {"ACCELSCOPE_PATH_SYSFS": "/sys", "ACCELSCOPE_WORKLOADS_KUBELET_SOCKET": "null"}
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | (driver.env if driver else {}) | own
        env["ACCELSCOPE_CONTROL_DIRECTORY"] = folder
        env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
        began = time.perf_counter()
        with _ended([sys.executable, *arguments[name], *flags], env) as process:
            exporter = Exporter(name, process.pid, port)
            while exporter.gpus_read() < (len(driver.gpus) if driver else 1):
                if process.poll() is not None or time.perf_counter() - began > 60:
                    sys.exit(f"{name} did not come to read every GPU")
                time.sleep(0.02)
            exporter.start_seconds = time.perf_counter() - began
            yield exporter
