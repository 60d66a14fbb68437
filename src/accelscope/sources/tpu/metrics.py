"""The metrics that only a TPU host has. Its chips also have the device metrics."""

from accelscope.model.metrics import gauge, histogram

INFO = gauge(
    "tpu_info",
    "The slice that this host is part of. What is not known is empty.",
    "generation",
    "accelerator_type",
    "topology",
    "slice",
    "worker_id",
)
SLICE_CHIPS = gauge("tpu_slice_chips", "Chips in the slice.", "slice")
SLICE_HOSTS = gauge("tpu_slice_hosts", "Hosts in the slice, each of which exports this.", "slice")
HOST_CHIPS = gauge("tpu_host_chips", "Chips that each host of the slice has.")
PEAK_FLOPS = gauge(
    "tpu_chip_peak_flops_per_second", "One chip's nominal bfloat16 operations a second."
)
PEAK_MEMORY = gauge("tpu_chip_peak_memory_bytes_per_second", "One chip's nominal HBM bandwidth.")
PEAK_INTERCONNECT = gauge(
    "tpu_chip_peak_interconnect_bytes_per_second",
    "One chip's nominal interconnect bandwidth, over all links and in both directions.",
)

EXECUTION = histogram(
    "tpu_hlo_execution_duration_seconds",
    "",
    "Time for one HLO program, in libtpu's own buckets.",
    "device_ordinal",
    "core_type",
)
TRANSFER = histogram(
    "tpu_transfer_duration_seconds",
    "",
    "Time for a Multislice transfer. route is dcn, dcn_inbound, host_to_device or device_to_host.",
    "route",
    "size",
)
COLLECTIVE = histogram(
    "tpu_collective_duration_seconds", "", "Time for one Multislice collective.", "size"
)
