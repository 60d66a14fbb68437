"""What a scrape shows of a deployed agent's access."""

_OWNER = "namespace", "pod", "container", "slurm_job", "unit"


def sampled_gpus(scrape):
    counts = scrape.all("device_power_samples_watts_count")
    return {sample.labels["uuid"] for sample in counts if sample.value}


def paused_gpus(scrape):
    return len(scrape.all("device_status_info", status="paused"))


def lacks_kernel_log(scrape):
    return bool(scrape.all("source_missing_info", reason="no_kernel_log"))


def has_rapl(scrape):
    return bool(scrape.get("host_rapl_energy_joules_total"))


def _owner(labels):
    return "/".join(filter(None, map(labels.get, _OWNER)))


def holders(scrape):
    """Each one's name, such as namespace/pod/container, its GPU, and how the agent learnt of it."""
    found = (sample.labels for sample in scrape.all("workload_allocation_info"))
    return {(_owner(labels), labels["uuid"], labels["origin"]) for labels in found}


def joules(scrape, uuid):
    """Of the holders that have been charged any."""
    found = scrape.all("workload_energy_joules_total", uuid=uuid)
    return {_owner(sample.labels): sample.value for sample in found if sample.value}


def attribution_gaps(scrape):
    signal = "workload_energy_joules_total"
    return set(scrape.by("reason", "device_signal_missing_info", signal=signal))
