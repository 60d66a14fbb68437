"""Cumulative histograms. Samples wait in a buffer, and all series are binned in one call."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from accelscope.histogram.kernel import resized
from accelscope.histogram.layout import Layout
from accelscope.model.metrics import Distribution

Key = TypeVar("Key", bound=Hashable)

_MAX_WAITING = 1 << 17  # samples
# Rows are padded to the longest, so these two bound the memory of one call.
_MAX_PADDED_ROW = 1024
_MAX_ROWS = 128
_MAX_SUM = 1e200  # of one batch: a sum that has overflowed stays infinite for good


class _Series:
    __slots__ = ("counts", "outliers", "sum")

    def __init__(self, layout: Layout) -> None:
        self.counts = np.zeros(layout.kernel.n_bins, np.int64)
        self.sum = 0.0
        self.outliers = layout.new_outliers()


class _Row(NamedTuple, Generic[Key]):
    key: Key
    weight: int
    values: NDArray[np.float64]


class Accumulator(Generic[Key]):
    """Histogram series that have the same buckets."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._series: dict[Key, _Series] = {}
        self._waiting: defaultdict[tuple[Key, int], list[NDArray[np.float64]]] = defaultdict(list)
        self._listed: defaultdict[tuple[Key, int], list[float]] = defaultdict(list)
        self._n_waiting = 0
        self._dropped: Counter[Key] = Counter()

    def add(self, key: Key, values: ArrayLike, weight: int = 1) -> None:
        """Buffer samples that count `weight` times. With none, the series still starts, at zero."""
        if key not in self._series:
            self._series[key] = _Series(self._layout)
        if isinstance(values, (list, tuple)):  # mostly one or two, which are not worth an array
            self._listed[key, weight] += values
            self._n_waiting += len(values)
        elif len(samples := np.asarray(values, np.float64)):
            self._waiting[key, weight].append(samples)
            self._n_waiting += len(samples)
        if self._n_waiting > _MAX_WAITING:
            self.flush()

    def remove(self, key: Key) -> None:
        self.flush()
        del self._series[key]

    def flush(self) -> None:
        if not self._n_waiting:
            self._listed.clear()
            return
        for row, values in self._listed.items():
            if values:
                self._waiting[row].append(np.array(values, np.float64))
        self._listed.clear()
        rows = [
            _Row(key, weight, parts[0] if len(parts) == 1 else np.concatenate(parts))
            for (key, weight), parts in self._waiting.items()
        ]
        self._waiting.clear()
        self._n_waiting = 0
        for batch in _batches(rows):
            self._bin(batch)

    def take_dropped(self) -> Counter[Key]:
        """How many of each series' samples were not finite, since the last call."""
        dropped, self._dropped = self._dropped, Counter()
        return dropped

    def distribution(self, key: Key) -> Distribution:
        self.flush()
        series = self._series[key]
        return self._layout.distribution(series.counts, series.sum, series.outliers)

    def distributions(self) -> tuple[tuple[Key, Distribution], ...]:
        return tuple((key, self.distribution(key)) for key in self._series)

    def _bin(self, rows: list[_Row[Key]]) -> None:
        samples, lengths = rows[0].values, None
        if len(rows) > 1:
            lengths = [len(row.values) for row in rows]
            samples = np.empty((len(rows), max(lengths)))
            for padded, row in zip(samples, rows, strict=True):
                padded[: len(row.values)] = row.values
        result = resized(self._layout.kernel, len(rows)).execute(samples, lengths)
        sums, dropped = result.sums.tolist(), result.dropped.tolist()
        if not all(abs(total) < _MAX_SUM for total in sums):
            self._bin([row._replace(values=_without_huge(row.values)) for row in rows])
            return
        with_outliers = set(self._layout.rows_with_outliers(result.counts))
        for i, (key, weight, values) in enumerate(rows):
            series = self._series[key]
            series.counts += result.counts[i] if weight == 1 else result.counts[i] * weight
            series.sum += sums[i] * weight
            if dropped[i]:
                self._dropped[key] += dropped[i]
            if i in with_outliers and series.outliers is not None:
                series.outliers.add(self._layout.outliers(values), weight)


def _without_huge(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(np.abs(values) < _MAX_SUM / len(values) / 2, values, np.nan)


def _batches(rows: list[_Row[Key]]) -> Iterator[list[_Row[Key]]]:
    short = [row for row in rows if len(row.values) <= _MAX_PADDED_ROW]
    for first in range(0, len(short), _MAX_ROWS):
        yield short[first : first + _MAX_ROWS]
    yield from ([row] for row in rows if len(row.values) > _MAX_PADDED_ROW)
