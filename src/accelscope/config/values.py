"""The spellings of a setting's value. A parser raises ValueError with what it expected."""

import itertools
import math
import re
from collections.abc import Callable
from difflib import get_close_matches
from os import PathLike
from typing import Any, NamedTuple, TypeVar

import msgspec

T = TypeVar("T")
Parser = Callable[[Any], T]

MAX_EDGES = 200

_SECONDS = {"ms": 1e-3, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_DURATION_PART = r"(\d+(?:\.\d+)?|\.\d+) ?(ms|sec|s|min|m|h) ?"
_UUID = re.compile(r"(gpu-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_SWITCH_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


class Address(NamedTuple):
    host: str  # empty for every interface
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _convert(value: Any, kind: type[T], expected: str) -> T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"expected {expected}") from None


def text(value: Any) -> str:
    result = _convert(str(value) if isinstance(value, PathLike) else value, str, "text")
    if not result or "\0" in result:
        raise ValueError("expected text")
    return result


def switch(value: Any) -> bool:
    if isinstance(value, str):
        value = _SWITCH_WORDS.get(value.strip().lower(), value.strip())
    return _convert(value, bool, "true or false")


def number(kind: type[float], low: float, high: float) -> Parser[float]:
    expected = f"{'a whole' if kind is int else 'a'} number from {low:g} to {high:g}"

    def parse(value: Any) -> float:
        result = _convert(value.strip() if isinstance(value, str) else value, kind, expected)
        if not low <= result <= high:
            raise ValueError(f"expected {expected}")
        return result

    return parse


class Duration(NamedTuple):
    """Parses to seconds. A bare number is refused: dcgm-exporter's users mean milliseconds."""

    shortest: str
    longest: str

    def __call__(self, value: Any) -> float:
        if not _seconds(self.shortest) <= _seconds(value) <= _seconds(self.longest):
            raise ValueError(f"expected a duration from {self.shortest} to {self.longest}")
        return _seconds(value)


def _seconds(value: Any) -> float:
    spelled = str(value).strip().lower()
    if not re.fullmatch(f"(?:{_DURATION_PART})+", spelled):
        raise ValueError("expected a duration with its unit, such as 1s or 500ms")
    parts = re.findall(_DURATION_PART, spelled)
    return round(sum(float(amount) * _SECONDS[unit] for amount, unit in parts), 6)


def one_of(*choices: str, **aliases: str) -> Parser[str]:
    def parse(value: Any) -> str:
        word = str(value).strip().lower()
        word = aliases.get(word, word)
        if word not in choices:
            nearest = get_close_matches(word, choices, 1, cutoff=0)[0]
            raise ValueError(f"expected one of {', '.join(choices)} (nearest: {nearest})")
        return word

    return parse


def address(value: Any) -> Address:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.%\w]+)\]|([\w.-]*)):(\d{1,5})", str(value).strip())
    if not match or int(match[3]) > 65535:
        raise ValueError("expected host:port, such as 127.0.0.1:10090, [::1]:10090 or :10090")
    return Address(match[1] or match[2], int(match[3]))


def device(value: Any) -> int | str:
    spelled = str(value).strip()
    if re.fullmatch(r"[0-9]{1,4}", spelled):
        return int(spelled)
    if not _UUID.fullmatch(spelled):
        raise ValueError("expected GPU indexes or whole UUIDs, as `nvidia-smi -L` prints them")
    return spelled


def optional(parse: Parser[T]) -> Parser[T | None]:
    return lambda value: None if value is None or value == "" else parse(value)


def list_of(parse: Parser[T]) -> Parser[tuple[T, ...]]:
    """A list, one item alone, or items between commas as the environment has to give them."""

    def parse_all(value: Any) -> tuple[T, ...]:
        if value is None:
            return ()
        if isinstance(value, str):
            value = [item.strip() for item in value.split(",") if item.strip()]
        return tuple(map(parse, value if isinstance(value, list | tuple | range) else [value]))

    return parse_all


def edges(value: Any) -> tuple[float, ...]:
    expected = f"a list of 1 to {MAX_EDGES} ascending numbers, none negative and without +Inf"
    try:
        bounds = list_of(float)(value)
    except (TypeError, ValueError):
        raise ValueError(f"expected {expected}") from None
    ascending = all(a < b for a, b in itertools.pairwise(bounds))
    if not (0 < len(bounds) <= MAX_EDGES and ascending and 0 <= bounds[0] <= bounds[-1] < math.inf):
        raise ValueError(f"expected {expected}")
    return bounds
