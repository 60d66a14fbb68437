"""Allocations from a folder that Slurm's prolog fills: a file for each GPU, a job on each line."""

import asyncio
import re
from pathlib import Path

from accelscope.model import reasons
from accelscope.model.workloads import Allocation, Owner
from accelscope.sources.schedulers.source import NoAllocationsError
from accelscope.sources.workers import in_thread
from accelscope.workloads import device_ids

MAX_FILE_BYTES = 4096
DEADLINE_SECONDS = 3.0

_JOB = re.compile(r"(?=.*\d)[\w.+:\[\]-]{1,64}", re.ASCII)  # the digit tells it from a title


class JobFiles:
    """The folder may be on NFS, so a read that hangs is left alone, and no second one starts."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._reading: asyncio.Future[list[Allocation]] | None = None

    async def list_allocations(self) -> list[Allocation]:
        if self._reading is None:
            self._reading = in_thread(lambda: read_folder(self._folder))
        if not (await asyncio.wait([self._reading], timeout=DEADLINE_SECONDS))[0]:
            raise NoAllocationsError(reasons.SCHEDULER_SLOW.text)
        finished, self._reading = self._reading, None
        return finished.result()


def read_folder(folder: Path) -> list[Allocation]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise NoAllocationsError(f"{reasons.JOB_FILES.text}: {folder}: {error.strerror}") from None
    allocations: list[Allocation] = []
    problem = None
    for path in paths:
        if (place := device_ids.of_job_file(path.name)) is not None:
            try:
                allocations += (
                    Allocation(Owner(slurm_job=j), "slurm", *place) for j in _jobs(path)
                )
            except (OSError, ValueError) as error:
                problem = f"{path}: {error.strerror if isinstance(error, OSError) else error}"
    if problem is not None:
        raise NoAllocationsError(f"{reasons.JOB_FILES.text}: {problem}", allocations)
    return allocations


def _jobs(path: Path) -> list[str]:
    if not path.is_file():
        return []
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:  # the job has just ended
        return []
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"larger than the limit of {MAX_FILE_BYTES} bytes")
    lines = (line.partition("#")[0] for line in data.decode("utf-8-sig").splitlines())
    jobs = [job for line in lines for job in re.split(r"[\s,;\"]+", line) if job]
    if strange := next((job for job in jobs if not _JOB.fullmatch(job)), None):
        raise ValueError(f"{strange[:40]!r} is not a job's id")
    return list(dict.fromkeys(jobs))
