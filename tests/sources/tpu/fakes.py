"""A made-up PCI tree, and libtpu's service on loopback."""

import grpc

from accelscope.proto import message_class
from accelscope.sources.tpu.source import SIGNALS
from tests.support.grpc_service import GrpcService
from tests.support.needs import data_file

DUTY, USED, TOTAL, BANDWIDTH = SIGNALS.values()
PCI_IDS = {
    "v2": (0x27, 0x4E),
    "v3": (0x27, 0x4F),
    "v4": (0x5E, 0),
    "v5e": (0x63, 0),
    "v5p": (0x62, 0),
    "v6e": (0x6F, 0),
    "7x": (0x76, 0),
}

Request = message_class("tpu.monitoring.runtime.MetricRequest")
Response = message_class("tpu.monitoring.runtime.MetricResponse")


def add_function(sysfs, address, vendor, device, subsystem=0, group=None):
    folder = sysfs / "bus/pci/devices" / address
    folder.mkdir(parents=True)
    for name, number in (("vendor", vendor), ("device", device), ("subsystem_device", subsystem)):
        (folder / name).write_text(f"{number:#06x}\n")
    if group is not None:
        (folder / "iommu_group").symlink_to(f"../../../../kernel/iommu_groups/{group}")


def make_sysfs(sysfs, generation, chips):
    add_function(sysfs, "0000:00:03.0", 0x1AE0, 0x42)  # Google's network card
    add_function(sysfs, "0000:00:02.0", 0x8086, 0x6F)
    for chip in range(chips):
        for function in range(2 if generation == "7x" else 1):
            add_function(sysfs, f"0000:01:{chip:02x}.{function}", 0x1AE0, *PCI_IDS[generation])
    return sysfs


def recorded_replies():
    files = {DUTY: "duty_cycle", USED: "hbm_usage", TOTAL: "hbm_total"}
    return {name: data_file(f"tpu/v6e_{file}.bin").read_bytes() for name, file in files.items()}


def gauges(values):
    entries = [
        {
            "attribute": {"key": "device-id", "value": {"int_attr": device}},
            "gauge": {"as_int" if isinstance(value, int) else "as_double": value},
        }
        for device, value in values.items()
    ]
    return Response(metric={"metrics": entries}).SerializeToString()


def distribution(counts, mean=100.0, buckets=None, **attributes):
    """One entry. By default its buckets end at 10, 100 and 1,000 µs."""
    pairs = [
        {
            "key": key.replace("buffer_", "buffer-"),
            "value": {"int_attr" if isinstance(value, int) else "string_attr": value},
        }
        for key, value in attributes.items()
    ]
    default = {"exponential_buckets": {"num_finite_buckets": 2, "growth_factor": 10, "scale": 10}}
    return message_class("tpu.monitoring.runtime.Metric")(
        attribute={"value": {"kvlist_attr": {"attributes": pairs}}},
        distribution={
            "count": sum(counts),
            "mean": mean,
            "bucket_counts": counts,
            "bucket_options": default if buckets is None else buckets,
        },
    )


class FakeRuntime(GrpcService):
    """`replies` maps a metric's name to the bytes of its answer. Others are not found."""

    def __init__(self, replies):
        super().__init__("tpu.monitoring.runtime.RuntimeMetricService", "GetRuntimeMetric")
        self.replies, self.port = replies, 0

    @property
    def flag(self):
        return f"--tpu.runtime-address=127.0.0.1:{self.port}"

    def _bind(self, server):
        self.port = server.add_insecure_port(f"127.0.0.1:{self.port}")

    def _answer(self, request, context):
        reply = self.replies.get(Request.FromString(request).metric_name)
        return (
            context.abort(grpc.StatusCode.NOT_FOUND, "no such metric") if reply is None else reply
        )
