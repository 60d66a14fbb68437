"""Why a reading is missing, and what to do about it.

A reason travels as text, which starts with the `text` of a row here and may go on with details.
`code` is what a label shows, so that the labels' values are bounded.
"""

import re
from functools import lru_cache
from typing import NamedTuple


class Reason(NamedTuple):
    code: str
    text: str
    remedy: str = ""


_NEWER_DRIVER = "Upgrade the NVIDIA driver."
_RESET = "Run `accelscope pause`, `nvidia-smi --gpu-reset -i INDEX` and `accelscope resume`."
_SEE_XIDS = "Look for Xid errors in `dmesg`."

UNSUPPORTED = Reason(
    "unsupported", "not supported by this GPU", "None: this card or virtual GPU lacks it."
)
NEEDS_GPM = Reason(
    "needs_gpm",
    "needs GPM, which Hopper and newer GPUs have",
    "Use a newer card, such as an H100, with driver 525 or later.",
)
UNDER_MIG = Reason(
    "mig", "not given while MIG is on", "Use the mig_* metrics where there is one, or turn MIG off."
)
NO_PERMISSION = Reason(
    "no_permission",
    "no permission",
    "Let this user open /dev/nvidia*. For MIG in a container, set NVIDIA_MIG_MONITOR_DEVICES=all.",
)
UNKNOWN_TO_DRIVER = Reason("driver_too_old", "not known to this driver", _NEWER_DRIVER)
OLD_DRIVER = Reason("driver_too_old", "the driver is too old", _NEWER_DRIVER)
OLD_BINDING = Reason(
    "binding_too_old", "nvidia-ml-py is too old", "Run `pip install --upgrade nvidia-ml-py`."
)
REMOVED = Reason("removed_from_driver", "removed from this driver", "Upgrade accelscope.")
NO_VALUE = Reason("no_value", "the driver gave no value", "None, unless it lasts.")
UNREADABLE = Reason("no_value", "the driver gave unreadable text", _NEWER_DRIVER)
WARMING_UP = Reason("no_value", "waiting for a second GPM sample", "Wait for the next poll.")
IMPOSSIBLE = Reason("impossible", "impossible reading", f"If it lasts, reset the GPU. {_SEE_XIDS}")
STALE = Reason("stale", "the last reading is too old", _SEE_XIDS)
DRIVER_ERROR = Reason("driver_error", "the driver failed with NVML error", _SEE_XIDS)
NOT_RECORDED = Reason("not_recorded", "not in the log", "Add the field to --query-gpu.")
NO_MEMINFO = Reason(
    "no_meminfo", "memory is shared with the host, whose meminfo is unreadable", "Set path.procfs."
)

OFF_BUS = Reason(
    "off_bus",
    "the GPU has fallen off the bus",
    "Drain the node and power-cycle it. If it recurs, check the card's power, cooling and seating.",
)
NEEDS_RESET = Reason("needs_reset", "the GPU needs a reset", _RESET)
NO_POWER = Reason("no_power", "the GPU lacks external power", "Check its power cables.")
INTERRUPT_FAULT = Reason(
    "interrupt_fault", "the GPU has an interrupt fault", f"Reboot the node. {_SEE_XIDS}"
)
NOT_LISTED = Reason(
    "not_listed",
    "the driver no longer lists the GPU",
    f"Check that `lspci` shows it, bound to the nvidia module. {_SEE_XIDS}",
)
ALL_CALLS_FAIL = Reason(
    "all_calls_fail",
    "every call fails",
    f"In a container, recreate it: it may have lost its device access. {_SEE_XIDS}",
)
NO_ANSWER = Reason("no_answer", "no answer", f"{_SEE_XIDS} If it lasts, reboot the node.")
CRASHES = Reason("crashes_driver", "reading it crashes the NVIDIA library", _RESET)
ASLEEP = Reason(
    "asleep",
    "the GPU is idle and left to sleep",
    "None: readings resume when a program wakes it. nvml.let_sleep: false keeps it awake.",
)
PAUSED = Reason("paused", "paused by an administrator", "Run `accelscope resume`.")
STARTING = Reason(
    "starting", "starting", "If this lasts, the driver hangs: look for Xid errors in `dmesg`."
)

NO_LIBRARY = Reason(
    "no_library",
    "libnvidia-ml.so.1 is missing (a container needs the NVIDIA runtime's utility capability)",
    "Install the driver, or add its folder to nvml.library_dirs. "
    "Start a container with --gpus all and NVIDIA_DRIVER_CAPABILITIES=utility.",
)
NOT_LOADED = Reason(
    "no_driver", "the NVIDIA kernel driver is not loaded", "Run `modprobe nvidia` on the host."
)
UNLOADED = Reason("no_driver", "the driver was unloaded", "Run `modprobe nvidia` on the host.")
NO_GPU = Reason(
    "no_gpu", "the driver lists none", "In a container, set NVIDIA_VISIBLE_DEVICES or --gpus."
)
NO_DEVICE_NODES = Reason(
    "no_permission",
    "the operating system denies access to the device nodes",
    "Allow /dev/nvidia* in the container's or the unit's device list.",
)
VERSION_MISMATCH = Reason(
    "version_mismatch",
    "the NVIDIA library and kernel module differ in version; reload the module or reboot",
    "Reload the nvidia module or reboot. Recreate a container that started before the upgrade.",
)
INIT_FAILS = Reason(
    "init_fails",
    "NVML does not start, with an unknown error",
    "In a container, recreate it: `systemctl daemon-reload` on the host can revoke its device "
    f"access for good. {_SEE_XIDS}",
)
DRIVER_HANGS = Reason(
    "no_answer", "the driver does not answer", f"{_SEE_XIDS} If it lasts, reboot the node."
)
STUCK = Reason(
    "stuck", "the driver's processes are stuck in the kernel", "Drain the node and reboot it."
)
DIED = Reason(
    "process_died", "the driver's process died", f"Check the agent's memory limit. {_SEE_XIDS}"
)
NO_KERNEL_LOG = Reason(
    "no_kernel_log",
    "the kernel log cannot be read",
    "To see the Xid errors that NVML misses, grant CAP_SYSLOG and, in a container, /dev/kmsg.",
)

_HOST_PIDS = "Run the agent with hostPID in Kubernetes, or with --pid=host in Docker."
OWN_PID_NAMESPACE = Reason(
    "pid_namespace", "processes outside the agent's PID namespace cannot be seen", _HOST_PIDS
)
HIDDEN_PROCESS = Reason(
    "hidden_process",
    "a GPU process is not in /proc",
    "If it lasts, lift hidepid: under systemd, with the processes.conf drop-in. Check path.procfs.",
)
SLOW_PROCFS = Reason(
    "no_answer", "reading /proc or the log folders blocks", "None, unless it lasts."
)
UNNAMED_POD = Reason(
    "unnamed_pod",
    "the log folders do not name the pod of a GPU process",
    "Let the agent list /var/log/pods and /var/log/containers, or set path.logs.",
)
NO_PROCESS_LIST = Reason(
    "no_process_list",
    "the driver does not list the GPU's processes",
    "Use driver 510 or later. For MIG in a container, set NVIDIA_MIG_MONITOR_DEVICES=all.",
)
NO_PROCESS_USE = Reason(
    "no_process_use",
    "several workloads share it, and the driver does not say which of them works",
    "None: their energy is unattributed. Under MIG, give each workload its own instance.",
)
NO_KUBELET = Reason(
    "no_kubelet",
    "the kubelet's socket is missing",
    "Mount the socket's folder, not the socket itself, or set workloads.kubelet_socket.",
)
KUBELET_DENIED = Reason(
    "no_permission", "the kubelet's socket is closed to this user", "Run the agent as user 0."
)
KUBELET_NEEDS_GRPC = Reason(
    "needs_grpcio",
    "asking the kubelet needs grpcio",
    "Install accelscope with its [kubernetes] extra.",
)
KUBELET_FAILS = Reason(
    "kubelet_fails", "the kubelet gave no list", "If it lasts, check the kubelet."
)
SCHEDULER_SLOW = Reason("no_answer", "the allocations are slow to come", "None, unless it lasts.")
JOB_FILES = Reason(
    "job_files",
    "the job mapping cannot be read",
    "Check workloads.job_mapping_dir: a file for each GPU, with a job's id on each line.",
)

TPU_IDLE = Reason(
    "idle",
    "no workload holds the TPU",
    "None. If one does, share its network, or set tpu.runtime_address.",
)
TPU_NO_ANSWER = Reason("no_answer", "libtpu's service does not answer", "Check the workload.")
TPU_GARBAGE = Reason(
    "garbled", "libtpu's service gave a garbled answer", "Check tpu.runtime_address."
)
TPU_LACKS_METRIC = Reason("unsupported", "not given by this libtpu", "Upgrade libtpu.")
TPU_NOT_CUMULATIVE = Reason(
    "unsupported",
    "libtpu's distribution is not cumulative",
    "None: no histogram can be made of it.",
)
TPU_TOO_MANY = Reason(
    "limit", "libtpu's distribution has too many series", "None: the limit is fixed."
)
TPU_UNMATCHED = Reason(
    "unmatched",
    "the workload's devices cannot be matched to chips",
    "Give the agent the workload's TPU_VISIBLE_CHIPS, or set devices.include.",
)
TPU_NO_SENSOR = Reason("unsupported", "no TPU reports it", "None: libtpu has no such reading.")
TPU_NO_CHIPS = Reason(
    "no_tpu", "sysfs shows no TPU", "Set path.sysfs or tpu.runtime_address, or tpu.enabled: false."
)
TPU_NEEDS_GRPC = Reason(
    "needs_grpcio", "grpcio is not installed", "Install accelscope with its [tpu] extra."
)
TPU_NEEDS_PLUGIN = Reason(
    "needs_device_plugin", "only GKE's device plugin gives it", "Set tpu.device_plugin_address."
)
TPU_PLUGIN_FAILS = Reason(
    "device_plugin_fails", "GKE's device plugin cannot be read", "Check tpu.device_plugin_address."
)
OTHER = Reason("other", "")

REASONS = tuple(each for each in tuple(globals().values()) if isinstance(each, Reason))


@lru_cache(maxsize=256)
def classify(text: str) -> Reason:
    """The row that a reason starts with, after any `gpu 3: `."""
    text = re.sub(r"^gpu \d+: ", "", text)
    return max((row for row in REASONS if text.startswith(row.text)), key=lambda r: len(r.text))
