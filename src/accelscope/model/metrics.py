"""How a metric is declared, and the values that a family of series holds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

PREFIX = "accelscope_"

MetricType = Literal["gauge", "counter", "histogram"]

Labels = tuple[str, ...]
"""Label values, in the order of `Metric.labels`."""


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Metric:
    name: str
    type: MetricType
    help: str
    labels: tuple[str, ...] = ()
    layout: str = ""
    """For a histogram, the key under `histograms` in the config that gives its buckets, if any."""

    def pairs(self, labels: Labels) -> Iterable[tuple[str, str]]:
        """One series' label names, each with its value."""
        return zip(self.labels, labels, strict=True)


class OpenMetric(Metric):
    """A metric whose series bring their own label names: their `Labels` are name, value, name..."""

    __slots__ = ()

    def pairs(self, labels: Labels) -> Iterable[tuple[str, str]]:
        return zip(labels[::2], labels[1::2], strict=True)


def gauge(name: str, text: str, *labels: str) -> Metric:
    return Metric(PREFIX + name, "gauge", text, labels)


def counter(name: str, text: str, *labels: str) -> Metric:
    return Metric(PREFIX + name, "counter", text, labels)


def histogram(name: str, layout: str, text: str, *labels: str) -> Metric:
    return Metric(PREFIX + name, "histogram", text, labels, layout)


class Point(NamedTuple):
    """The value of one series."""

    metric: Metric
    labels: Labels
    value: "float | Distribution"


class NativeBuckets(NamedTuple):
    """Prometheus' exponential buckets: counts by index, without the empty ones."""

    schema: int
    zero_threshold: float
    zero_count: int
    positive: dict[int, int]
    negative: dict[int, int]


class Distribution(NamedTuple):
    """The value of one histogram series."""

    edges: tuple[float, ...]
    cumulative: tuple[int, ...]  # one more than edges: the last is the count
    sum: float
    native: Callable[[], NativeBuckets] | None = None
    """The same samples' native buckets, worked out only for a scraper that takes them."""


class Family(NamedTuple):
    """All series of one metric at one moment."""

    metric: Metric
    series: tuple[tuple[Labels, float | Distribution], ...]
