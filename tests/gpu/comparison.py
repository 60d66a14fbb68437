"""Compares a scrape with what nvidia-smi says of the same card, without the agent's own reader."""

import csv
from typing import NamedTuple

MIB = 2**20
FLAGS = {"No": 0, "Yes": 1, "Disabled": 0, "Enabled": 1, "Not Active": 0, "Active": 1}


class Pair(NamedTuple):
    metric: str
    scale: float  # the metric's units in one of nvidia-smi's
    slack: float  # in nvidia-smi's units
    relative_slack: float = 0
    labels: tuple[tuple[str, str], ...] = ()


LABELS = {
    "index": "index",
    "name": "model",
    "pci.bus_id": "pci_bus_id",
    "driver_version": "driver_version",
}
GAUGES = {
    "memory.total": Pair("device_memory_total_bytes", MIB, 1),
    "memory.used": Pair("device_memory_used_bytes", MIB, 16),
    "utilization.gpu": Pair("device_utilization_ratio", 0.01, 5),
    "utilization.memory": Pair("device_memory_busy_ratio", 0.01, 10),
    "temperature.gpu": Pair("device_temperature_celsius", 1, 2),
    "temperature.memory": Pair("device_memory_temperature_celsius", 1, 2),
    "fan.speed": Pair("device_fan_speed_ratio", 0.01, 5),
    "power.draw": Pair("device_power_watts", 1, 5, 0.1),  # an average, beside an instant reading
    "enforced.power.limit": Pair("device_power_limit_watts", 1, 0.01),
    **{
        f"clocks.current.{clock}": Pair("device_clock_hertz", 1e6, 0, 0.05, (("clock", clock),))
        for clock in ("graphics", "sm", "memory", "video")
    },
    "utilization.encoder": Pair("device_encoder_utilization_ratio", 0.01, 10),
    "utilization.decoder": Pair("device_decoder_utilization_ratio", 0.01, 10),
    "pcie.link.gen.max": Pair("device_pcie_link_max_generation", 1, 0),
    "pcie.link.gen.current": Pair("device_pcie_link_generation", 1, 0),
    "pcie.link.width.max": Pair("device_pcie_link_max_lanes", 1, 0),
    "pcie.link.width.current": Pair("device_pcie_link_lanes", 1, 0),
    "mig.mode.current": Pair("device_mig_enabled", 1, 0),
    "remapped_rows.pending": Pair("device_row_remap_pending", 1, 0),
    "remapped_rows.failure": Pair("device_row_remap_failed", 1, 0),
    "retired_pages.pending": Pair("device_page_retirement_pending", 1, 0),
    **{
        field: Pair(f"device_{metric}", 1, 0, labels=(("error", error),))
        for error, rows in (("corrected", "correctable"), ("uncorrected", "uncorrectable"))
        for field, metric in (
            (f"ecc.errors.{error}.volatile.total", "ecc_volatile_errors"),
            (f"ecc.errors.{error}.aggregate.total", "ecc_lifetime_errors"),
            (f"remapped_rows.{rows}", "remapped_rows"),
        )
    },
    # The power cap comes and goes under load, so it is checked by its time instead.
    **{
        f"clocks_event_reasons.{field}": Pair("device_throttled", 1, 0, labels=(("reason", ours),))
        for field, ours in (
            ("hw_slowdown", "hw_slowdown"),
            ("hw_thermal_slowdown", "hw_thermal"),
            ("hw_power_brake_slowdown", "hw_power_brake"),
            ("sw_thermal_slowdown", "sw_thermal"),
            ("sync_boost", "sync_boost"),
        )
    },
}
QUERY = ("uuid", "compute_cap", *LABELS, *GAUGES)


def rows(text):
    """The rows of `--format=csv`, keyed without the units."""
    reader = csv.DictReader(text.splitlines(), skipinitialspace=True)
    return [{key.split(" [")[0]: value for key, value in row.items()} for row in reader]


def number(text):
    """None for N/A and its like."""
    try:
        return float(text.split()[0])
    except ValueError:
        return FLAGS.get(text)


def disagreements(before, scrape, after):
    """By nvidia-smi's field: what the agent says, and what nvidia-smi said before and after it."""
    uuid, found = before["uuid"], {}
    (info,) = scrape.all("device_info", uuid=uuid)
    for field, label in LABELS.items():
        if info.labels[label] != before[field]:
            found[field] = info.labels[label], before[field], after[field]
    for field, pair in GAUGES.items():
        value = scrape.get(pair.metric, uuid=uuid, **dict(pair.labels))
        ours = None if value is None else value / pair.scale
        if not _agrees(ours, [number(before[field]), number(after[field])], pair):
            found[field] = ours, before[field], after[field]
    return found


def _agrees(ours, theirs, pair):
    if ours is None or None in theirs:
        return ours in theirs
    slack = pair.slack + pair.relative_slack * max(theirs)
    return min(theirs) - slack <= ours <= max(theirs) + slack
