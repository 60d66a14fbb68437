"""Works out the slice from all that is said of it. Cloud metadata is never asked."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelscope.config.schema import Tpu
from accelscope.model.metrics import Point
from accelscope.model.snapshot import TPUTopology
from accelscope.model.tpu_generations import GENERATIONS, Generation
from accelscope.sources.tpu import claims, metrics
from accelscope.sources.tpu.chips import Chip
from accelscope.sources.tpu.claims import Claim

log = logging.getLogger(__name__)

_CHIPS_A_HOST_IN_A_POD = 4
_SPELLED_FREELY = ("accelerator_type", "topology", "name", "first_host")


@dataclass(frozen=True, slots=True)
class Layout:
    topology: TPUTopology
    generation: Generation | None
    accelerator_type: str
    shape: str
    slice: str
    worker_id: int | None

    def points(self) -> Iterator[Point]:
        it, chip = self.topology, self.generation
        worker = "" if self.worker_id is None else str(self.worker_id)
        name = chip.name if chip else ""
        yield Point(metrics.INFO, (name, self.accelerator_type, self.shape, self.slice, worker), 1)
        for metric, labels, value in (
            (metrics.SLICE_CHIPS, (self.slice,), it.num_chips),
            (metrics.SLICE_HOSTS, (self.slice,), it.num_hosts),
            (metrics.HOST_CHIPS, (), it.chips_per_host),
            (metrics.PEAK_FLOPS, (), chip.bf16_flops if chip else None),
            (metrics.PEAK_MEMORY, (), chip.hbm_bytes_per_second if chip else None),
            (metrics.PEAK_INTERCONNECT, (), 1e9 * (it.interconnect_bandwidth or 0)),
        ):
            if value:
                yield Point(metric, labels, value)


def work_out(settings: Tpu, environment: Mapping[str, str], chips: Sequence[Chip]) -> Layout:
    """The config beats the file, which beats the environment, which beats sysfs."""
    said = [*claims.from_config(settings)]
    said += claims.from_file(Path(settings.env_file)) if settings.env_file else ()
    said += claims.from_environment(environment)
    if chips:
        said.append(Claim("generation", chips[0].generation.name, "sysfs"))
        said.append(Claim("chips_per_host", len(chips), "sysfs"))
    facts = _first_of_each(said)
    generation = next((each for each in GENERATIONS if each.name == facts.get("generation")), None)
    sizes = _complete(generation, *map(facts.get, ("num_chips", "chips_per_host", "num_hosts")))
    name = facts.get("name") or facts.get("first_host", "")
    if name and (number := environment.get("MEGASCALE_SLICE_ID", "")).isdecimal():
        name = f"{name}/{number[:6]}"
    return Layout(
        TPUTopology(*sizes, generation.interconnect_gb_per_second if generation else None),
        generation,
        facts.get("accelerator_type", ""),
        facts.get("topology", ""),
        facts.get("slice", name),
        facts.get("worker_id"),
    )


def _first_of_each(said: Iterable[Claim]) -> dict[str, Any]:
    first: dict[str, Claim] = {}
    for claim in said:
        kept = first.setdefault(claim.field, claim)
        if kept.value != claim.value and claim.field not in _SPELLED_FREELY:
            log.warning(
                "TPU %s is taken as %s, from %s, but %s gives %s",
                *(claim.field, kept.value, kept.origin, claim.origin, claim.value),
            )
    return {field: claim.value for field, claim in first.items()}


def _complete(
    generation: Generation | None, chips: int | None, per_host: int | None, hosts: int | None
) -> tuple[int | None, int | None, int | None]:
    """Any two give the third."""
    if chips is None:
        return per_host * hosts if per_host and hosts else None, per_host, hosts
    if per_host is None and hosts is None and generation is not None:
        per_host = chips if chips <= generation.most_chips_in_one_vm else _CHIPS_A_HOST_IN_A_POD
    if per_host and not hosts and chips % per_host == 0:
        hosts = chips // per_host
    if hosts and not per_host and chips % hosts == 0:
        per_host = chips // hosts
    if (per_host or hosts) and (per_host or 0) * (hosts or 0) != chips:
        log.warning(
            "The TPU slice has %d chips, which is not %s hosts of %s chips",
            *(chips, hosts or "any number of", per_host or "equally many"),
        )
    return chips, per_host, hosts
