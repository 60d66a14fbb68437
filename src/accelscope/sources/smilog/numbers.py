"""A cell's number, with or without its unit, in any locale's spelling."""

import math
import re
import unicodedata

from accelscope.sources.smilog.columns import same_unit

_NO_VALUE = re.compile(r"|-+|\[.*\]|#?n/?a|nan|null|none|not supported|unknown error")
_NUMBER = re.compile(r"([-+]?[\d.,' ]*\d\.?)(e[-+]?\d{1,3})? ?(.*)")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,' ])\d{3}(\1\d{3})*")
_WHOLE_UNITS = ("MiB", "MHz")  # nvidia-smi gives these no decimals
_MAX_CACHED = 50_000


class AmbiguousError(Exception):
    """The cell can be read as two different numbers, so the log is refused."""


class Numbers(dict[str, float]):
    """Maps a cell to its number, or to NaN for `[N/A]`. Raises ValueError for anything else."""

    def __init__(self, unit: str) -> None:
        self._unit = unit

    def __missing__(self, cell: str) -> float:
        if len(self) >= _MAX_CACHED:
            self.clear()
        value = self[cell] = _parse(cell, self._unit)
        return value


def _parse(cell: str, unit: str) -> float:
    text = unicodedata.normalize("NFKC", cell).strip().lower().replace("\N{MINUS SIGN}", "-")
    if _NO_VALUE.fullmatch(text):
        return math.nan
    match = _NUMBER.fullmatch(text)
    if not match or (match[3] and not same_unit(match[3], unit)):
        raise ValueError(f"{cell.strip()[:40]!r} is not a number of {unit}")
    digits, exponent = match[1], match[2] or ""
    if not exponent and _GROUPED.fullmatch(digits):
        whole = float(re.sub(r"[.,' ]", "", digits))
        if unit in _WHOLE_UNITS or not re.fullmatch(r"[-+]?\d+[.,]\d+", digits):
            return whole
        if unit == "W" and 1000 < whole < 3000:  # both a board's peak and a laptop's idle
            raise AmbiguousError(
                f"{cell.strip()!r} may be {whole:g} W or {whole / 1000:g} W; "
                "save the log without thousands separators, and with at most two decimals"
            )
    point = max(digits.rfind("."), digits.rfind(","))
    integer, fraction = (digits[:point], digits[point + 1 :]) if point >= 0 else (digits, "")
    if _GROUPED.fullmatch(integer):
        integer = re.sub(r"[.,' ]", "", integer)
    try:
        return float(f"{integer}.{fraction}{exponent}")
    except ValueError:
        raise ValueError(f"{cell.strip()[:40]!r} is not a number of {unit}") from None
