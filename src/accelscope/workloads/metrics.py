"""The only metrics that name a pod, a job or a process."""

from accelscope.model.device_metrics import DEVICE
from accelscope.model.metrics import counter, gauge

WORKLOAD = (*DEVICE, "namespace", "pod", "container", "slurm_job", "unit")
PROCESS = (*WORKLOAD, "pid", "name")

ALLOCATION = gauge(
    "workload_allocation_info",
    "A holder of the device, even an idle one. origin is kubelet, slurm or process.",
    *WORKLOAD,
    "origin",
)
MIG_ALLOCATION = gauge(
    "workload_mig_allocation_info", "A MIG instance that it holds.", *WORKLOAD, "gpu_instance"
)
ENERGY = counter(
    "workload_energy_joules_total", "Its estimated share of the device's energy.", *WORKLOAD
)
BUSY = counter(
    "workload_busy_seconds_total", "Its estimated share of the device's busy time.", *WORKLOAD
)
ALLOCATED = counter(
    "workload_allocated_seconds_total",
    "Time for which it held the device. Holders that share one divide the time.",
    *WORKLOAD,
)
MEMORY = gauge("workload_memory_used_bytes", "Device memory that its processes use.", *WORKLOAD)
PROCESS_MEMORY = gauge(
    "workload_process_memory_used_bytes",
    "Device memory that one process uses. Needs workloads.processes.",
    *PROCESS,
)
PROCESS_UTILIZATION = gauge(
    "workload_process_utilization_ratio",
    "Share of time with one process's work on the device. Needs workloads.processes.",
    *PROCESS,
)
UNATTRIBUTED = counter(
    "device_unattributed_energy_joules_total", "Energy that is charged to no workload.", *DEVICE
)
DEFERRED = gauge(
    "device_deferred_energy_joules",
    "Energy of new workloads, whose counters stay at 0 until each scraper has seen them.",
    *DEVICE,
)
OVER_LIMIT = gauge(
    "workloads_over_limit",
    "Holders and processes that have no series now, because of workloads.limit.",
)
