"""What dcgm-exporter has series for, a GPU or a MIG instance, and the labels that it gives each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from accelscope.config.schema import Dcgm
from accelscope.export.dcgm.fields import Field
from accelscope.model.metrics import Labels
from accelscope.model.workloads import WorkloadSnapshot
from accelscope.store.view import DeviceView, Readings


class Row(NamedTuple):
    gpu: DeviceView
    instance: Readings | None
    labels: Labels
    """As name, value, name..., like all labels here."""
    pods: dict[Labels, list[WorkloadSnapshot]]
    jobs: list[Labels]

    def readings(self, field: Field) -> Readings:
        return self.instance if self.instance and field.of_instance else self.gpu.whole

    def value(self, field: Field) -> float | None:
        values = self.readings(field).values
        # A log has one figure for power, whichever the driver gave nvidia-smi.
        is_logged = field.signal == "power_usage_watts" and self.gpu.identity.source == "replay"
        found = values.get("power_consumption" if is_logged else field.signal)
        return None if found is None else field.convert(found)

    def text(self, field: Field) -> str:
        """A field as a label. Empty where it is unknown."""
        if (value := self.value(field)) is not None:
            return f"{value:.0f}" if value == int(value) else f"{value:f}"
        return texts_of(self.gpu).get(field.signal, "")


def texts_of(gpu: DeviceView) -> dict[str, str]:
    it = gpu.identity
    minor = "" if it.minor is None else str(it.minor)
    return {"driver_version": it.driver_version, "minor": minor, **gpu.texts}


def rows_of(gpu: DeviceView, settings: Dcgm, host: str) -> Iterator[Row]:
    it = gpu.identity
    model = "-".join(it.model.split()) if settings.dashes_in_model_name else it.model
    labels: Labels = ("gpu", str(it.index), "UUID", it.uuid, "pci_bus_id", it.pci_bus_id)
    labels += "device", f"nvidia{it.index}", "modelName", model  # the index, not the minor number
    if settings.host_label is not None:
        labels += settings.host_label, host
    holders = [each for each in gpu.workloads if each.origin != "process"]
    # A GPU that is down has no instances, and its last Xid still needs a row.
    has_instances = gpu.instances or (settings.devices == "instances" and gpu.is_up)
    if settings.devices == "gpus" or not has_instances:
        yield _row(gpu, None, labels, holders, settings)
        return
    for (number, profile), readings in gpu.instances.items():
        own = (*labels, "GPU_I_PROFILE", profile, "GPU_I_ID", str(number))
        yield _row(gpu, readings, own, [h for h in holders if number in h.gpu_instances], settings)


def _row(
    gpu: DeviceView,
    instance: Readings | None,
    labels: Labels,
    holders: Sequence[WorkloadSnapshot],
    settings: Dcgm,
) -> Row:
    pods: dict[Labels, list[WorkloadSnapshot]] = {}
    for each in holders:
        if (it := each.owner).pod and settings.kubernetes is not False:
            key = "pod", it.pod, "namespace", it.namespace, "container", it.container
            if settings.shared_gpus or not pods:
                pods.setdefault(key, []).append(each)
    jobs = {each.owner.slurm_job for each in holders if settings.hpc_jobs} - {""}
    return Row(gpu, instance, labels, pods, [("hpc_job", job) for job in sorted(jobs)])
