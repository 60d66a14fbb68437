"""HistogramKernel: checks its arguments, plans once, and hands the samples to a back end."""

import math
import operator
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from accelscope.histogram.backend import Backend, Lengths, Totals
from accelscope.histogram.numpy_backend import NumpyBackend
from accelscope.histogram.plan import Plan, make_plan

BACKENDS = ("auto", "c", "numpy")

_DEFAULT_MAX_THREADS = 8  # past this, memory bandwidth is the limit
_TABLE_PAYS_AFTER = 4096  # samples; for fewer, bisection is over before a table is built


@dataclass(frozen=True, slots=True, eq=False)
class HistogramResult:
    """What one `execute` found."""

    counts: NDArray[np.int64]
    """`[n_features, n_bins]`. Bin `i` holds `edges[i - 1] < value <= edges[i]`."""
    sums: NDArray[np.float64]
    """`[n_features]`: the sum of the samples that were counted."""
    dropped: NDArray[np.int64]
    """`[n_features]`: how many samples were NaN or infinite."""
    edges: NDArray[np.float64]
    """`[n_bins - 1]` where shared edges were given, else `[n_features, n_bins - 1]`."""


class HistogramKernel:
    """Bins `n_features` rows of samples into `n_bins` each, exactly as `searchsorted` would.

    `n_samples` is the row length that the estimates assume; `execute` takes any length.
    `edges` are the `n_bins - 1` ascending, upper-inclusive bounds, shared or one row a feature.
    Without them, each call divides each feature's finite range into equal widths.
    `threads` caps the threads that the `c` back end uses for a large input.
    A kernel keeps no state between calls, and threads may share it.
    """

    def __init__(
        self,
        n_features: int,
        n_bins: int,
        n_samples: int,
        *,
        edges: ArrayLike | None = None,
        backend: str = "auto",
        threads: int | None = None,
    ) -> None:
        self.n_features = _whole("n_features", n_features, 1)
        self.n_bins = _whole("n_bins", n_bins, 1)
        self.n_samples = _whole("n_samples", n_samples, 0)
        if threads is None:
            threads = min(os.cpu_count() or 1, _DEFAULT_MAX_THREADS)
        self._backend = _load_backend(backend, _whole("threads", threads, 1))
        self._fixed: tuple[Plan, NDArray[np.float64]] | None = None
        if edges is not None:
            checked = _checked_edges(edges, self.n_features, self.n_bins)
            self._fixed = make_plan(np.atleast_2d(checked)), checked

    @property
    def backend(self) -> str:
        """The name of the back end in use."""
        return self._backend.name

    def execute(self, samples: Any, lengths: ArrayLike | None = None) -> HistogramResult:
        """Bin `samples[n_features, n]`. With `lengths`, only the first `lengths[i]` of row `i`."""
        backend = self._backend
        rows = self._checked_rows(backend.adopt(samples))
        ends = None if lengths is None else _checked_lengths(lengths, *rows.shape)
        plan, edges = self._fixed or self._plan_for(backend, rows, ends)
        totals = Totals.zeros(self.n_features, self.n_bins)
        backend.add(plan, rows, ends, totals)
        return HistogramResult(*totals, edges)

    def _checked_rows(self, samples: Any) -> Any:
        if samples.dtype.kind not in "fiub":
            raise TypeError(f"expected samples that are real numbers, got dtype {samples.dtype}")
        if samples.ndim == 1 and self.n_features == 1:
            return samples[np.newaxis]
        if samples.ndim != 2 or len(samples) != self.n_features:
            raise ValueError(
                f"expected samples of shape ({self.n_features}, n), one row for each feature, "
                f"got {samples.shape}"
            )
        return samples

    def _plan_for(
        self, backend: Backend, rows: Any, lengths: Lengths
    ) -> tuple[Plan, NDArray[np.float64]]:
        edges = np.empty((self.n_features, self.n_bins - 1))
        for i, row in enumerate(rows):
            low, high = backend.finite_range(row if lengths is None else row[: lengths[i]])
            edges[i] = _equal_widths(low, high, self.n_bins)
        width = rows.shape[1]
        return make_plan(edges, width if width >= _TABLE_PAYS_AFTER else 0), edges


def _load_backend(name: str, threads: int) -> Backend:
    if name not in BACKENDS:
        raise ValueError(f"expected backend to be one of {', '.join(BACKENDS)}, got {name!r}")
    if name == "numpy":
        return NumpyBackend()
    try:
        from accelscope.histogram.c_backend import CBackend
    except ImportError as error:
        if name == "auto":
            return NumpyBackend()
        raise ImportError(
            "the c back end was not built: reinstall accelscope with a C compiler and the "
            "Python headers present, or use backend='numpy'"
        ) from error
    return CBackend(threads)


def _whole(name: str, value: int, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"expected {name} to be an integer, got {value!r}") from None
    if number < least:
        raise ValueError(f"expected {name} to be at least {least}, got {number}")
    return number


def _checked_edges(edges: ArrayLike, n_features: int, n_bins: int) -> NDArray[np.float64]:
    shapes = (n_bins - 1,), (n_features, n_bins - 1)
    expected = (
        f"expected edges of shape {shapes[0]} or {shapes[1]}: the n_bins - 1 upper bounds, "
        "since the last bin ends at +Inf"
    )
    try:
        array = np.array(edges, np.float64, order="C")
    except ValueError as error:
        raise ValueError(expected) from error
    if array.shape not in shapes:
        raise ValueError(f"{expected}; got {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError("expected finite edges; the last bin already ends at +Inf")
    unsorted = array[..., 1:] <= array[..., :-1]
    if unsorted.any():
        first, then = array[..., :-1][unsorted][0], array[..., 1:][unsorted][0]
        raise ValueError(f"expected strictly ascending edges, but {then} follows {first}")
    array.flags.writeable = False
    return array


def _checked_lengths(lengths: ArrayLike, n_features: int, width: int) -> NDArray[np.int64]:
    array = np.asarray(lengths)
    if array.shape != (n_features,) or array.dtype.kind not in "iu":
        raise ValueError(
            f"expected lengths to be {n_features} integers, one for each feature, "
            f"got shape {array.shape} of {array.dtype}"
        )
    if array.min() < 0 or array.max() > width:
        raise ValueError(
            f"expected lengths from 0 to {width}, the width of samples, "
            f"got {array.min()} to {array.max()}"
        )
    return array.astype(np.int64)


def _equal_widths(low: float, high: float, n_bins: int) -> NDArray[np.float64]:
    """The inner edges of `n_bins` equal bins. An empty range, or a point, gets a width of 1."""
    if low > high:
        low, high = 0.0, 1.0
    elif low == high:
        low, high = low - 0.5, high + 0.5
    scale = 1.0 if math.isfinite(2 * (high - low)) else 4.0  # the width itself can overflow
    edges = np.linspace(low / scale, high / scale, n_bins + 1)[1:-1] * scale
    return np.maximum.accumulate(edges)  # rounding can disorder a range a few floats wide
