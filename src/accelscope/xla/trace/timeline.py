"""Turns one device's intervals into time for each operation, and idle time."""

from collections import defaultdict
from collections.abc import Container, Iterable
from typing import NamedTuple

Interval = tuple[int, int, int]
"""The start, minus the length, and a number for the operation: sorted, a loop precedes its body."""


class Times(NamedTuple):
    """In picoseconds."""

    by_operation: dict[int, int]
    covered: int


def times(intervals: Iterable[Interval], containers: Container[int] = ()) -> Times:
    """`intervals` are sorted. A container, such as a loop, gets the time that nothing fills."""
    spent: defaultdict[int, int] = defaultdict(int)
    open_containers: list[tuple[int, int]] = []
    covered = 0
    now = -(1 << 80)

    def fill_until(moment: int) -> None:
        nonlocal now, covered
        while open_containers and now < moment:
            end, container = open_containers[-1]
            gap = max(0, min(end, moment) - now)
            spent[container] += gap
            covered += gap
            now += gap
            if end <= now:
                open_containers.pop()

    for start, minus_length, operation in intervals:
        if start > now:
            if open_containers:
                fill_until(start)
            now = start
        end = start - minus_length
        if operation in containers:
            open_containers.append((end, operation))
        else:
            spent[operation] -= minus_length
            if end > now:
                covered += end - now
                now = end
    fill_until(1 << 80)
    return Times(spent, covered)


def shared_times(intervals: Iterable[Interval]) -> dict[int, int]:
    """Each moment is divided equally among the operations that are under way in it."""
    edges = sorted(
        edge
        for start, minus_length, operation in intervals
        for edge in ((start, 1, operation), (start - minus_length, -1, operation))
    )
    spent: defaultdict[int, int] = defaultdict(int)
    share = under_way = before = 0  # `share` is what an operation that never ended would have got
    for moment, step, operation in edges:
        if under_way > 0:
            share += (moment - before) // under_way
        spent[operation] -= step * share
        under_way += step
        before = moment
    return spent


def extent(intervals: list[Interval]) -> int:
    """From the first start to the last end."""
    if not intervals:
        return 0
    return max(start - minus for start, minus, _ in intervals) - min(intervals)[0]
