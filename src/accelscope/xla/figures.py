"""Arithmetic on figures that may be unknown."""

from collections.abc import Iterable

PICOSECONDS = 1e12

_LARGEST = 1e30  # far past any real count, and sums of these stay finite


def plausible(value: object) -> float | None:
    """XLA writes -1 for a cost that it does not know, and xprof NaN for 0 / 0."""
    return float(value) if isinstance(value, int | float) and 0 <= value <= _LARGEST else None


def known_sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def seconds_sum(values: Iterable[float | None]) -> float | None:
    """Added in whole picoseconds, so that the order does not matter."""
    total = known_sum(round(value * PICOSECONDS) for value in values if value is not None)
    return None if total is None else total / PICOSECONDS


def ratio(part: float | None, whole: float | None) -> float | None:
    return plausible(part / whole) if part is not None and whole else None
