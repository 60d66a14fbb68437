"""What /proc says of one process. Each read raises OSError if the process is gone or hidden."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's PROC_PID_INIT_INO
_STAT = re.compile(r"\d+ \((.*)\) \S+ (\d+)(?: \S+){17} (\d+) ", re.DOTALL)
_STEP_TITLE = re.compile(r"slurmstepd: \[(\d{1,10})\.")
_GPU_NODES = ("/dev/nvidia", "/dev/dxg")  # the second is WSL's
_MAX_ANCESTORS = 64


class Stat(NamedTuple):
    name: str
    parent: int
    started_at: float
    """In seconds on CLOCK_BOOTTIME."""


class Procfs:
    def __init__(self, root: str) -> None:
        self._root = root

    def is_in_host_namespace(self) -> bool:
        """Whether this process is. A kernel with no PID namespaces has no link to read."""
        try:
            return os.readlink(f"{self._root}/self/ns/pid") == _HOST_PID_NAMESPACE
        except OSError:
            return True

    def stat(self, pid: int) -> Stat:
        if (found := _STAT.match(self._text(pid, "stat"))) is None:
            raise ProcessLookupError
        return Stat(found[1], int(found[2]), int(found[3]) / os.sysconf("SC_CLK_TCK"))

    def cgroups(self, pid: int) -> str:
        return self._text(pid, "cgroup")

    def has_a_gpu_open(self, pid: int) -> bool:
        for name in os.listdir(folder := f"{self._root}/{pid}/fd"):
            with suppress(FileNotFoundError):  # closed since the listing
                if os.readlink(f"{folder}/{name}").startswith(_GPU_NODES):
                    return True
        return False

    def slurm_job(self, pid: int) -> str | None:
        """The number in the title of the slurmstepd that it descends from."""
        with suppress(OSError):
            for _ in range(_MAX_ANCESTORS):
                stat = self.stat(pid := self.stat(pid).parent)
                if stat.name == "slurmstepd":
                    title = _STEP_TITLE.match(self._text(pid, "cmdline"))
                    return title[1] if title else None
        return None

    def _text(self, pid: int, name: str) -> str:
        with open(f"{self._root}/{pid}/{name}", "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
