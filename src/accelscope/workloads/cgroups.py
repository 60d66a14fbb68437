"""What a process's cgroup paths say of whose it is.

Seen from a container, a path starts with `/../..` and can lack any of its upper levels, so no
pattern is tied to the root.
"""

import re
from typing import NamedTuple

# A static pod's UID is a hash with no dashes. The systemd driver writes dashes as underscores.
_POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){4}[0-9a-f]{8})(?![0-9a-f])")
_CONTAINER = re.compile(r"[/:-]([0-9a-f]{64})(?![0-9a-f])")
# cgroup v1, then v2. From Slurm 26.05 the folder has the job's SLUID in place of its number.
_JOB = re.compile(
    r"(?:/slurm[^/]*/uid_\d+|slurmstepd[^/]*\.scope)/(?:job_(\d{1,10})|(s[0-9A-Z]{13}))(?=/|$)"
)
_UNIT = re.compile(r"/([^/]+\.(?:service|scope))(?=/|$)")
# Users name the groups under their own manager as they like, so as to be anyone's pod or job.
_DELEGATED = re.compile(r"/user@\d+\.service/")


class Cgroups(NamedTuple):
    pod_uid: str = ""
    container_id: str = ""
    rootless_id: str = ""
    """In place of `container_id`, where a user chose it."""
    slurm_job: str = ""
    job_folder: str = ""
    """The job's own group, relative to /sys/fs/cgroup."""
    unit: str = ""


def parse(text: str) -> Cgroups:
    """`text` is /proc/PID/cgroup. Under v1, each controller may know another part."""
    lines = (line.split(":", 2) for line in text.split("\n"))
    found = [_parse_path(*line[1:]) for line in lines if len(line) == 3]
    return Cgroups(*(next(filter(None, values), "") for values in zip(*found, strict=True)))


def _parse_path(controllers: str, path: str) -> Cgroups:
    trusted = _DELEGATED.split(path)[0]
    pods = list(_POD.finditer(trusted))  # the last, since a node can itself run in a pod
    container = _CONTAINER.search(path, pods[-1].end() if pods else 0)
    container_id = container[1] if container else ""
    is_rootless = container is not None and container.end() > len(trusted)
    job = _JOB.search(trusted)
    units = _UNIT.findall(path)
    return Cgroups(
        pods[-1][1].replace("_", "-") if pods else "",
        "" if is_rootless else container_id,
        container_id if is_rootless else "",
        job[1] or job[2] if job else "",
        f"{controllers.removeprefix('name=')}{path[: job.end()]}".lstrip("/") if job else "",
        units[-1] if units else "",
    )
