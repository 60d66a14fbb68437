"""The daemon's own `process_*` metrics, as families of ours."""

from collections.abc import Iterator
from functools import cache

from prometheus_client import ProcessCollector

from accelscope.model.metrics import Family, Metric

_declared = cache(Metric)  # a metric is known by its identity


class ProcessFamilies:
    def __init__(self) -> None:
        self._collector = ProcessCollector(registry=None)

    def __call__(self) -> Iterator[Family]:
        for family in self._collector.collect():
            sample = family.samples[0]
            is_counter = family.type == "counter"
            metric = _declared(
                sample.name, "counter" if is_counter else "gauge", family.documentation
            )
            yield Family(metric, (((), sample.value),))
