"""The series of a capture's summary."""

from collections import defaultdict
from collections.abc import Iterator

from accelscope.model.metrics import Family, Labels, Metric
from accelscope.xla import metrics
from accelscope.xla.messages import Summary

MAX_OPERATION_SERIES = 10


def families(summary: Summary, with_operations: bool) -> tuple[Family, ...]:
    series: defaultdict[Metric, list[tuple[Labels, float]]] = defaultdict(list)
    for metric, labels, value in _points(summary, with_operations):
        if value is not None:
            series[metric].append((labels, float(value)))
    return tuple(Family(metric, tuple(each)) for metric, each in series.items())


def _points(
    summary: Summary, with_operations: bool
) -> Iterator[tuple[Metric, Labels, float | None]]:
    yield metrics.INFO, (summary.device_type,), 1
    yield metrics.TIMESTAMP, (), summary.timestamp
    yield metrics.BUSY, (), summary.busy_seconds
    yield metrics.IDLE, (), summary.idle_ratio
    yield metrics.KNOWN_COST, (), summary.known_cost_ratio
    yield metrics.FLOP_UTILIZATION, (), summary.flop_utilization_ratio
    yield metrics.BANDWIDTH_UTILIZATION, (), summary.memory_bandwidth_utilization_ratio
    for category in summary.categories:
        yield metrics.CATEGORY_SECONDS, (category.name,), category.seconds
        yield metrics.CATEGORY_FLOPS, (category.name,), category.flops
        yield metrics.CATEGORY_BYTES, (category.name,), category.bytes_accessed
    for program in summary.programs:
        yield metrics.PROGRAM_SECONDS, (program.name,), program.seconds
        yield metrics.PROGRAM_RUNS, (program.name,), program.occurrences
    for limit, seconds in summary.seconds_by_limit.items():
        yield metrics.LIMIT_SECONDS, (limit,), seconds
    for each in summary.operations[:MAX_OPERATION_SERIES] if with_operations else ():
        labels = each.program, each.name
        yield metrics.OPERATION_SECONDS, labels, each.seconds
        if each.optimal_seconds is not None and each.seconds:
            yield metrics.OPERATION_EFFICIENCY, labels, min(1, each.optimal_seconds / each.seconds)
