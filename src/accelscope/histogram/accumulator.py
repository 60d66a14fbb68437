"""Cumulative histograms. Samples wait in a buffer, and all series are binned in one call."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from accelscope.histogram.kernel import resized
from accelscope.histogram.layout import Layout
from accelscope.model.metrics import Distribution, Labels

_MAX_WAITING = 1 << 17  # samples
# Rows are padded to the longest, so these two bound the memory of one call.
_MAX_PADDED_ROW = 1024
_MAX_ROWS = 128


class _Series:
    __slots__ = ("counts", "outliers", "sum")

    def __init__(self, layout: Layout) -> None:
        self.counts = np.zeros(layout.kernel.n_bins, np.int64)
        self.sum = 0.0
        self.outliers = layout.new_outliers()


_Row = tuple[_Series, NDArray[np.float64]]


class Accumulator:
    """All series of one histogram metric."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._series: dict[Labels, _Series] = {}
        self._waiting: defaultdict[_Series, list[NDArray[np.float64]]] = defaultdict(list)
        self._n_waiting = 0

    def add(self, labels: Labels, values: ArrayLike) -> None:
        """Buffer samples. With none, the series still starts to exist, at zero."""
        series = self._series.get(labels)
        if series is None:
            series = self._series[labels] = _Series(self._layout)
        samples = np.asarray(values, np.float64)
        if len(samples):
            self._waiting[series].append(samples)
            self._n_waiting += len(samples)
        if self._n_waiting > _MAX_WAITING:
            self.flush()

    def flush(self) -> None:
        rows = [(series, np.concatenate(parts)) for series, parts in self._waiting.items()]
        self._waiting.clear()
        self._n_waiting = 0
        for batch in _batches(rows):
            self._bin(batch)

    def distributions(self) -> tuple[tuple[Labels, Distribution], ...]:
        self.flush()
        return tuple(
            (labels, self._layout.distribution(series.counts, series.sum, series.outliers))
            for labels, series in self._series.items()
        )

    def _bin(self, rows: list[_Row]) -> None:
        lengths = [len(values) for _, values in rows]
        samples = rows[0][1]
        if len(rows) > 1:
            samples = np.empty((len(rows), max(lengths)))
            for padded, (_, values) in zip(samples, rows, strict=True):
                padded[: len(values)] = values
        result = resized(self._layout.kernel, len(rows)).execute(samples, lengths)
        for (series, _), counts, total in zip(
            rows, result.counts, result.sums.tolist(), strict=True
        ):
            series.counts += counts
            series.sum += total
        for position in self._layout.rows_with_outliers(result.counts):
            series, values = rows[position]
            assert series.outliers is not None
            series.outliers.add(self._layout.outliers(values))


def _batches(rows: list[_Row]) -> Iterator[list[_Row]]:
    short = [row for row in rows if len(row[1]) <= _MAX_PADDED_ROW]
    for first in range(0, len(short), _MAX_ROWS):
        yield short[first : first + _MAX_ROWS]
    yield from ([row] for row in rows if len(row[1]) > _MAX_PADDED_ROW)
