"""Counters and histograms: what only grows, and what no scrape resets."""

from collections import defaultdict
from collections.abc import Iterator

from numpy.typing import ArrayLike

from accelscope.config.schema import Buckets, Histograms
from accelscope.histogram.accumulator import Accumulator
from accelscope.histogram.layout import Layout
from accelscope.model.metrics import Family, Labels, Metric


class Totals:
    def __init__(self, layouts: Histograms) -> None:
        self._layouts = layouts
        self._counters: defaultdict[Metric, dict[Labels, float]] = defaultdict(dict)
        self._histograms: dict[Metric, Accumulator[Labels]] = {}

    def increase(self, metric: Metric, labels: Labels, amount: float) -> None:
        series = self._counters[metric]
        series[labels] = series.get(labels, 0.0) + amount

    def observe(self, metric: Metric, labels: Labels, values: ArrayLike) -> None:
        if metric not in self._histograms:
            buckets: Buckets = getattr(self._layouts, metric.layout)
            layout = Layout(buckets.edges, buckets.resolution, buckets.max_buckets)
            self._histograms[metric] = Accumulator(layout)
        self._histograms[metric].add(labels, values)

    def flush(self) -> None:
        for accumulator in self._histograms.values():
            accumulator.flush()

    def families(self) -> Iterator[Family]:
        for metric, series in self._counters.items():
            yield Family(metric, tuple(series.items()))
        for metric, accumulator in self._histograms.items():
            yield Family(metric, accumulator.distributions())
