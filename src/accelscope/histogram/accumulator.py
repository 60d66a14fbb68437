"""Cumulative histograms. Samples wait in a buffer, and all series are binned in one call."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from accelscope.histogram.kernel import HistogramKernel
from accelscope.model.metrics import Distribution, Labels

_MAX_WAITING = 1 << 17  # samples


class _Series:
    def __init__(self, n_bins: int) -> None:
        self.counts = np.zeros(n_bins, np.int64)
        self.sum = 0.0
        self.waiting: list[NDArray[np.float64]] = []


class Accumulator:
    """All series of one histogram metric."""

    def __init__(self, edges: Sequence[float]) -> None:
        self._edges = tuple(map(float, edges))
        self._series: dict[Labels, _Series] = {}
        self._kernel: HistogramKernel | None = None
        self._n_waiting = 0

    def add(self, labels: Labels, values: ArrayLike) -> None:
        """Buffer samples. With none, the series still starts to exist, at zero."""
        series = self._series.get(labels)
        if series is None:
            series = self._series[labels] = _Series(len(self._edges) + 1)
        samples = np.asarray(values, np.float64)
        if len(samples):
            series.waiting.append(samples)
            self._n_waiting += len(samples)
        if self._n_waiting > _MAX_WAITING:
            self.flush()

    def flush(self) -> None:
        if not self._n_waiting:
            return
        rows = list(self._series.values())
        lengths = [sum(map(len, series.waiting)) for series in rows]
        samples = np.empty((len(rows), max(lengths)))
        for row, series, length in zip(samples, rows, lengths, strict=True):
            if length:
                np.concatenate(series.waiting, out=row[:length])
                series.waiting.clear()
        self._n_waiting = 0
        if self._kernel is None or self._kernel.n_features != len(rows):
            self._kernel = HistogramKernel(
                len(rows), len(self._edges) + 1, max(lengths), edges=self._edges, threads=1
            )
        result = self._kernel.execute(samples, lengths)
        for series, counts, total in zip(rows, result.counts, result.sums.tolist(), strict=True):
            series.counts += counts
            series.sum += total

    def distributions(self) -> tuple[tuple[Labels, Distribution], ...]:
        self.flush()
        return tuple(
            (labels, Distribution(self._edges, tuple(series.counts.cumsum().tolist()), series.sum))
            for labels, series in self._series.items()
        )
