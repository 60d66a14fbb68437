"""Checks what callers give the kernel. Each error says what was expected."""

import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def whole(name: str, value: int, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"expected {name} to be an integer, got {value!r}") from None
    if number < least:
        raise ValueError(f"expected {name} to be at least {least}, got {number}")
    return number


def checked_edges(edges: ArrayLike, n_features: int, n_bins: int) -> NDArray[np.float64]:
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


def checked_lengths(lengths: ArrayLike, n_features: int, width: int) -> NDArray[np.int64]:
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


def checked_rows(samples: Any, n_features: int) -> Any:
    """The samples as `[n_features, n]`."""
    dtype = samples.dtype
    # Rounding a long double to float64 could move it across an edge.
    if (dtype.kind not in "fiub" or dtype.itemsize > 8) and dtype.name != "bfloat16":
        raise TypeError(
            "expected samples that are real numbers of at most 64 bits, with NaN for a missing "
            f"one, got dtype {dtype}"
        )
    if samples.ndim == 2 and len(samples) == n_features:
        return samples
    if samples.ndim == 1 and n_features == 1:
        return samples[np.newaxis]
    raise ValueError(
        f"expected samples of shape ({n_features}, n), one row for each feature, "
        f"got {samples.shape}"
    )
