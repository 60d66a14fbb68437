"""The daemon's own `process_*` metrics, as families of ours."""

from collections.abc import Iterator

from prometheus_client import ProcessCollector

from accelscope.model.metrics import Family, Metric


class ProcessFamilies:
    def __init__(self) -> None:
        self._collector = ProcessCollector(registry=None)

    def __call__(self) -> Iterator[Family]:
        for family in self._collector.collect():
            sample = family.samples[0]
            is_counter = family.type == "counter"
            metric = Metric(sample.name, "counter" if is_counter else "gauge", family.documentation)
            yield Family(metric, (((), sample.value),))
