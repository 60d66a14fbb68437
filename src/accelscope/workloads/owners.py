"""Finds the owners of the processes that the driver lists on one GPU. It blocks on files."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from accelscope.model import reasons
from accelscope.model.workloads import Allocation, Owner, ProcessSnapshot, Usage
from accelscope.workloads import cgroups
from accelscope.workloads.pod_logs import PodLogs
from accelscope.workloads.procfs import Procfs

_SHORT_ID = 12  # as `docker ps` shows it


class Roots(NamedTuple):
    procfs: str
    sysfs: str
    logs: str


class Owners:
    def __init__(self, uuid: str, roots: Roots) -> None:
        self._uuid = uuid
        self._procfs = Procfs(roots.procfs)
        self._cgroupfs = f"{roots.sysfs}/fs/cgroup"
        self._logs = roots.logs
        self._is_on_host = self._procfs.is_in_host_namespace()
        self._named: dict[cgroups.Cgroups, Owner] = {}
        self._jobs: dict[Allocation, str] = {}

    def find(self, listed: Sequence[ProcessSnapshot], listed_at: float) -> Usage:
        """`listed_at` is on CLOCK_BOOTTIME. Nothing is remembered by PID, since PIDs are reused."""
        logs = PodLogs(self._logs)
        named: dict[cgroups.Cgroups, Owner] = {}
        gaps = set() if self._is_on_host else {reasons.OWN_PID_NAMESPACE.text}
        processes = []
        for process in listed:
            try:
                name, groups = self._read(process.pid, listed_at)
            except OSError:
                if self._is_on_host:
                    gaps.add(reasons.HIDDEN_PROCESS.text)
                processes.append(process)
                continue
            owner = named.get(groups) or self._named.get(groups)
            if (owner := owner or self._name(groups, process.pid, logs)) is None:
                gaps.add(reasons.UNNAMED_POD.text)
            else:
                named[groups] = owner
                if groups.job_folder:
                    job = owner if owner.pod else Owner(slurm_job=owner.slurm_job)
                    allocation = Allocation(job, "slurm", self._uuid, process.gpu_instance)
                    self._jobs[allocation] = f"{self._cgroupfs}/{groups.job_folder}"
            processes.append(replace(process, name=name, owner=owner))
        self._named = named
        return Usage(processes, self._running_jobs(processes), self._is_on_host, gaps=sorted(gaps))

    def _read(self, pid: int, listed_at: float) -> tuple[str, cgroups.Cgroups]:
        # Older drivers give the host's PIDs even to a container, where they mean other processes.
        if not self._is_on_host and not self._procfs.has_a_gpu_open(pid):
            raise ProcessLookupError
        groups = cgroups.parse(self._procfs.cgroups(pid))
        stat = self._procfs.stat(pid)  # second, so that it vouches for the first
        if stat.started_at > listed_at:
            raise ProcessLookupError
        return stat.name, groups

    def _name(self, groups: cgroups.Cgroups, pid: int, logs: PodLogs) -> Owner | None:
        """None in a pod whose name cannot be found."""
        job = groups.slurm_job
        if job and not job.isdigit():
            job = self._procfs.slurm_job(pid) or job
        if pod := logs.owner(groups.pod_uid, groups.container_id):
            return replace(pod, slurm_job=job)
        if groups.pod_uid:
            return Owner(slurm_job=job) if job else None
        container = (groups.container_id or groups.rootless_id)[:_SHORT_ID]
        if job or container:
            return Owner(container=container, slurm_job=job)
        return Owner(unit=groups.unit)

    def _running_jobs(self, processes: Sequence[ProcessSnapshot]) -> list[Allocation]:
        """A job that has used the GPU holds it for as long as its cgroup lasts."""
        present = {each.owner.slurm_job for each in processes if each.owner}
        self._jobs = {
            job: folder
            for job, folder in self._jobs.items()
            if job.owner.slurm_job in present or os.path.isdir(folder)
        }
        return list(self._jobs)
