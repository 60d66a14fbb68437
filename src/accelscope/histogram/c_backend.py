"""The `c` back end: feeds the extension module, from several threads when the input is large."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accelscope.histogram import _binning
from accelscope.histogram.backend import HostBackend, Lengths, Totals, tiles
from accelscope.histogram.plan import Plan

SAMPLES_PER_THREAD = 1 << 20  # about five times the cost of starting the thread
_TWO_THREADS = 2 * SAMPLES_PER_THREAD
_THREAD_OBJECT_BYTES = 8192  # a Thread, its Future and their locks, by tracemalloc

_READ_IN_PLACE = (np.dtype(np.float64), np.dtype(np.float32))


class CBackend(HostBackend):
    name = "c"

    def __init__(self, max_threads: int) -> None:
        self._max_threads = max_threads
        self.saturating_samples = max_threads * 2 * SAMPLES_PER_THREAD

    def add(self, plan: Plan, samples: NDArray[Any], lengths: Lengths, totals: Totals) -> None:
        if samples.size < _TWO_THREADS or self._max_threads == 1:
            _add(plan, samples, lengths, totals)
        else:
            self._add_in_threads(plan, samples, lengths, totals)

    def _add_in_threads(
        self, plan: Plan, samples: NDArray[Any], lengths: Lengths, totals: Totals
    ) -> None:
        threads = self._threads(samples.size)
        n_rows, width = samples.shape

        def add_columns(part: int) -> Totals:
            left, right = width * part // threads, width * (part + 1) // threads
            own = Totals.zeros(*totals.counts.shape)
            _add(plan, samples[:, left:right], None if lengths is None else lengths - left, own)
            return own

        def add_rows(part: int) -> None:
            rows = slice(n_rows * part // threads, n_rows * (part + 1) // threads)
            row_lengths = None if lengths is None else lengths[rows]
            _add(plan.rows(rows), samples[rows], row_lengths, totals.rows(rows))

        with ThreadPoolExecutor(threads, "accelscope-binning") as pool:
            if _splits_by_row(n_rows, threads):
                list(pool.map(add_rows, range(threads)))
                return
            with np.errstate(over="ignore", invalid="ignore"):
                for own in pool.map(add_columns, range(threads)):
                    for total, part in zip(totals, own, strict=True):
                        np.add(total, part, out=total)

    def scratch_bytes(self, n_features: int, n_bins: int, n_samples: int) -> int:
        threads = self._threads(n_features * n_samples)
        private = threads > 1 and not _splits_by_row(n_features, threads)
        own_totals = 8 * n_features * (n_bins + 2) if private else 0
        objects = _THREAD_OBJECT_BYTES if threads > 1 else 0
        return threads * (_binning.scratch_bytes(n_bins, n_samples) + own_totals + objects)

    def _threads(self, size: int) -> int:
        return max(1, min(self._max_threads, size // SAMPLES_PER_THREAD))


def _splits_by_row(n_rows: int, threads: int) -> bool:
    """Whole rows need no private counts, but share the work evenly only when there are many."""
    return n_rows >= 8 * threads


def _add(plan: Plan, samples: NDArray[Any], lengths: Lengths, totals: Totals) -> None:
    if samples.dtype in _READ_IN_PLACE:
        _binning.add(samples, *plan, *totals, lengths)
    else:
        for rows, values, tile_lengths in tiles(samples, lengths):
            _binning.add(values, *plan.rows(rows), *totals.rows(rows), tile_lengths)
