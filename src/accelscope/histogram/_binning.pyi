from typing import Any

from numpy.typing import NDArray

def add(
    samples: NDArray[Any],
    edges: NDArray[Any],
    rules: NDArray[Any],
    table: NDArray[Any],
    counts: NDArray[Any],
    sums: NDArray[Any],
    dropped: NDArray[Any],
    lengths: NDArray[Any] | None,
    /,
) -> None: ...

add_portable = add

def scratch_bytes(n_bins: int, width: int, /) -> int: ...
