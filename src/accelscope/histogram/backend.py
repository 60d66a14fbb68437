"""What the kernel asks of a back end, and what back ends share."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from accelscope.histogram.plan import Plan

Lengths = NDArray[np.int64] | None


class Totals(NamedTuple):
    """What a back end adds to."""

    counts: NDArray[np.int64]
    sums: NDArray[np.float64]
    dropped: NDArray[np.int64]

    @classmethod
    def zeros(cls, n_features: int, n_bins: int) -> "Totals":
        counts = np.zeros((n_features, n_bins), np.int64)
        return cls(counts, np.zeros(n_features), np.zeros(n_features, np.int64))

    def rows(self, which: slice) -> "Totals":
        return Totals(self.counts[which], self.sums[which], self.dropped[which])


class Backend(Protocol):
    name: str

    def adopt(self, samples: Any) -> Any:
        """The samples as an array that `add` reads, with no copy where that is possible."""

    def add(self, plan: Plan, samples: Any, lengths: Lengths, totals: Totals) -> None:
        """Bin `samples[n_features, n]` into `totals`."""

    def finite_range(self, row: Any) -> tuple[float, float]:
        """The least and greatest finite value, or (inf, -inf) where there is none."""

    def scratch_bytes(self, n_features: int, n_bins: int, n_samples: int) -> int:
        """What `add` allocates for float64 samples of this shape."""


TILE = 1 << 14  # samples; a tile and its two scratch arrays fit in the L2 cache


def tiles(
    samples: NDArray[Any], lengths: Lengths, max_rows: int = TILE
) -> Iterator[tuple[slice, NDArray[np.float64], Lengths]]:
    """Cut any real array into float64 pieces of at most `TILE`: (rows, values, their lengths)."""
    n_rows, width = samples.shape
    step = max(1, min(max_rows, TILE // max(width, 1)))
    for top in range(0, n_rows, step):
        rows = slice(top, top + step)
        end = width if lengths is None else int(lengths[rows].max())
        for left in range(0, end, TILE):
            values = samples[rows, left : min(left + TILE, end)].astype(np.float64, copy=False)
            yield rows, values, None if lengths is None else lengths[rows] - left


class HostBackend:
    """The part that is the same for all back ends that read host memory."""

    def adopt(self, samples: Any) -> NDArray[Any]:
        if type(samples) is np.ndarray:
            return samples
        if hasattr(samples, "filled"):  # a masked array: asarray would unmask it
            samples = samples.astype(np.float64).filled(np.nan)
        try:
            return np.asarray(samples)
        except ValueError as error:
            raise ValueError(
                "expected samples with rows of equal length; pad ragged rows and pass `lengths`"
            ) from error

    def finite_range(self, row: NDArray[Any]) -> tuple[float, float]:
        low, high = np.inf, -np.inf
        for _, values, _ in tiles(row[np.newaxis], None):
            least, greatest = values.min(), values.max()
            if not (np.isfinite(least) and np.isfinite(greatest)):
                finite = values[np.isfinite(values)]
                least, greatest = finite.min(initial=np.inf), finite.max(initial=-np.inf)
            low, high = min(low, float(least)), max(high, float(greatest))
        return low, high
