"""What a scrape shows of a deployed agent's access."""


def sampled_gpus(scrape):
    counts = scrape.all("device_power_samples_watts_count")
    return {sample.labels["uuid"] for sample in counts if sample.value}


def paused_gpus(scrape):
    return len(scrape.all("device_status_info", status="paused"))


def lacks_kernel_log(scrape):
    return bool(scrape.all("source_missing_info", reason="no_kernel_log"))


def has_rapl(scrape):
    return bool(scrape.get("host_rapl_energy_joules_total"))
