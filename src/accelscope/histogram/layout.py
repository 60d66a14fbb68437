"""One set of bins from which both a histogram's classic and its native buckets are read.

The bins are cut at the classic edges and at the native bounds in a window around them, so one pass
of the kernel serves both. The rare sample outside the window gets its native bucket separately.
"""

import copy
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from accelscope.histogram.exponential import (
    ZERO_THRESHOLD,
    SparseBuckets,
    indexes_of,
    schema_for,
    upper_bounds,
)
from accelscope.histogram.kernel import HistogramKernel
from accelscope.model.metrics import Distribution, NativeBuckets

_MARGIN_OCTAVES = 4
_MAX_WINDOW = 1024  # native bounds; each costs every series 8 bytes


class Layout:
    def __init__(
        self, edges: Sequence[float], resolution_percent: float | None, max_buckets: int
    ) -> None:
        self.edges = tuple(map(float, edges))
        self._schema = None if resolution_percent is None else schema_for(resolution_percent)
        self._max_buckets = max_buckets
        self._indexes = np.empty(0, np.int64)
        self._bounds = np.empty(0)
        if self._schema is not None:
            self._indexes = _window(np.array(self.edges), self._schema)
            self._bounds = upper_bounds(self._indexes, self._schema)
        cuts = np.array(sorted({*self.edges, *self._bounds.tolist()}))  # np.union1d loads np.ma
        self._at_edges = np.append(cuts.searchsorted(self.edges), len(cuts))
        self._at_bounds = cuts.searchsorted(self._bounds)
        self.kernel = HistogramKernel(1, len(cuts) + 1, 0, edges=cuts, threads=1)

    def new_outliers(self) -> SparseBuckets | None:
        """Where a series keeps its samples from outside the window, if it has native buckets."""
        return None if self._schema is None else SparseBuckets(self._schema, self._max_buckets)

    def rows_with_outliers(self, counts: NDArray[np.int64]) -> list[int]:
        if self._schema is None:
            return []
        below, above = counts[:, : self._at_bounds[0] + 1], counts[:, self._at_bounds[-1] + 1 :]
        return np.flatnonzero(below.any(axis=1) | above.any(axis=1)).tolist()

    def outliers(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        outside = (values <= self._bounds[0]) | (values > self._bounds[-1])
        return values.compress(outside & np.isfinite(values))

    def distribution(
        self, counts: NDArray[np.int64], total: float, outliers: SparseBuckets | None
    ) -> Distribution:
        cumulative = counts.cumsum()
        native = partial(self._native, cumulative, copy.copy(outliers)) if outliers else None
        return Distribution(self.edges, tuple(cumulative[self._at_edges].tolist()), total, native)

    def _native(self, cumulative: NDArray[np.int64], outliers: SparseBuckets) -> NativeBuckets:
        assert self._schema is not None
        counts, every = np.diff(cumulative[self._at_bounds]), copy.copy(outliers)
        used = np.flatnonzero(counts)
        inside = zip(self._indexes[1:][used].tolist(), counts[used].tolist(), strict=True)
        every.add_positive(dict(inside), self._schema)
        return NativeBuckets(
            every.schema, ZERO_THRESHOLD, every.zero_count, every.positive, every.negative
        )


def _window(edges: NDArray[np.float64], schema: int) -> NDArray[np.int64]:
    positive = edges[edges > 0].clip(1e-30, 1e30) if edges[-1] > 0 else np.ones(1)
    indexes, margin = indexes_of(positive, schema), _MARGIN_OCTAVES << schema
    middle = indexes[len(indexes) // 2]
    first = max(indexes[0] - margin, middle - _MAX_WINDOW // 2)
    last = min(indexes[-1] + margin, middle + _MAX_WINDOW // 2 - 1)
    return np.arange(first, last + 1)
