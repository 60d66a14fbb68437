"""Who runs on the demo's GPUs."""

from typing import NamedTuple

from accelscope.model.workloads import Allocation, Origin, Owner, ProcessSnapshot, Usage


class _Tenant(NamedTuple):
    owner: Owner
    origin: Origin
    program: str = ""  # none for one that is idle
    share: float = 1.0


_TRAINING = _Tenant(Owner(slurm_job="48211"), "slurm", "python")
_TENANTS = {
    5: [_Tenant(Owner("serving", "chat-6d9c7b-x2k4p", "server"), "kubelet", "vllm")],
    6: [
        _Tenant(Owner("serving", "chat-6d9c7b-m8q7w", "server"), "kubelet", "vllm", 0.6),
        _Tenant(Owner("search", "embed-5f8b4-t6zrd", "server"), "kubelet", "tritonserver", 0.3),
        _Tenant(Owner(slurm_job="48230"), "slurm", "python", 0.1),
    ],
    7: [_Tenant(Owner("research", "notebook-0", "jupyter"), "kubelet")],
}


def usage(index: int, uuid: str, memory_bytes: float, busy_percent: float) -> Usage:
    tenants = _TENANTS.get(index, [_TRAINING])
    processes = [
        ProcessSnapshot(
            41_000 + 10 * index + number,
            each.program,
            each.owner,
            memory_bytes=round(each.share * memory_bytes),
            utilization=round(each.share * busy_percent),
        )
        for number, each in enumerate(tenants)
        if each.program
    ]
    return Usage(processes, [Allocation(each.owner, each.origin, uuid) for each in tenants])
