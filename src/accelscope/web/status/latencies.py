"""Applications' and libtpu's histograms, in their finest buckets."""

import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise, zip_longest
from typing import Any, NamedTuple

from accelscope.model.metrics import PREFIX, Distribution, Family, Labels, Metric, OpenMetric

MAX_SERIES = 12

Bucket = tuple[float, float, int]
"""The lower and upper bound, which become null in JSON where they are infinite, and the count."""


class _Series(NamedTuple):
    metric: Metric
    labels: Labels
    value: Distribution


def describe(families: Iterable[Family]) -> dict[str, Any]:
    """Each metric's busiest series is chosen before any metric's second."""
    ranked = [_busiest_first(each) for each in families if _is_shown(each.metric)]
    ranked.sort(key=lambda each: -each[0].value.cumulative[-1] if each else 0)
    in_turn = filter(None, chain.from_iterable(zip_longest(*ranked)))
    chosen = sorted(islice(in_turn, MAX_SERIES), key=lambda it: (it.metric.name, it.labels))
    return {"series": list(map(_describe, chosen)), "total": sum(map(len, ranked))}


def _is_shown(metric: Metric) -> bool:
    is_foreign = isinstance(metric, OpenMetric) or metric.name.startswith(f"{PREFIX}tpu_")
    return metric.type == "histogram" and is_foreign


def _busiest_first(family: Family) -> list[_Series]:
    series = (_Series(family.metric, k, v) for k, v in family.series if isinstance(v, Distribution))
    return sorted(series, key=lambda each: -each.value.cumulative[-1])


def _describe(series: _Series) -> dict[str, Any]:
    return {
        "name": series.metric.name,
        "labels": [pair for pair in series.metric.pairs(series.labels) if pair[1]],
        "buckets": [each for each in _buckets(series.value) if each[2]],
    }


def _buckets(value: Distribution) -> Iterator[Bucket]:
    """In ascending order."""
    if value.native is None:
        bounds, totals = pairwise((-math.inf, *value.edges, math.inf)), (0, *value.cumulative)
        for (low, high), (below, up_to) in zip(bounds, pairwise(totals), strict=True):
            yield low, high, up_to - below
        return
    native = value.native()

    def bound(index: int) -> float:
        return float(f"{2 ** min(index * 2.0**-native.schema, 1023):.5g}")

    for index, count in sorted(native.negative.items(), reverse=True):
        yield -bound(index), -bound(index - 1), count
    yield 0, 0, native.zero_count
    for index, count in sorted(native.positive.items()):
        yield bound(index - 1), bound(index), count
