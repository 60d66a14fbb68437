"""Our families as prometheus_client's, for its encoders and for a program's own registry."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from prometheus_client import Metric as ClientFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from accelscope.model.metrics import Distribution, Family, Metric


@lru_cache(maxsize=256)
def _bounds(edges: tuple[float, ...]) -> tuple[str, ...]:
    return (*map(floatToGoString, edges), "+Inf")


def is_bare_counter(metric: Metric) -> bool:
    """One without `_total`, which neither OpenMetrics nor prometheus_client can call a counter."""
    return metric.type == "counter" and not metric.name.endswith("_total")


def to_client(family: Family) -> ClientFamily:
    metric = family.metric
    name = metric.name.removesuffix("_total") if metric.type == "counter" else metric.name
    result = ClientFamily(name, metric.help, "unknown" if is_bare_counter(metric) else metric.type)
    for label_values, value in family.series:
        labels = dict(metric.pairs(label_values))
        if isinstance(value, Distribution):
            for bound, count in zip(_bounds(value.edges), value.cumulative, strict=True):
                result.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
            result.add_sample(f"{name}_count", labels, value.cumulative[-1])
            result.add_sample(f"{name}_sum", labels, value.sum)
        else:
            result.add_sample(metric.name, labels, value)
    return result


class FamilyCollector(Collector):
    """A collector of whatever families the function gives at each scrape."""

    def __init__(self, families: Callable[[], Iterable[Family]]) -> None:
        self._families = families

    def describe(self) -> Iterable[ClientFamily]:
        """Nothing, so that registering does not collect: the families come and go."""
        return ()

    def collect(self) -> Iterator[ClientFamily]:
        return map(to_client, self._families())
