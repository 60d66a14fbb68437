"""The binary batch format, which docs/applications.md specifies. Everything is little-endian."""

import struct
from collections.abc import Mapping

MARK = b"\xffAS"  # no UTF-8 text, and so no StatsD line, starts with 0xFF
HEADER = MARK + b"\x01"
RECORD = struct.Struct("<cHH")  # the kind, the key's length in bytes, the number of values
SEPARATOR = b"\xff"

HISTOGRAM, COUNTER, GAUGE, DROPPED = b"h", b"c", b"g", b"x"


def key_of(name: str, labels: Mapping[str, str]) -> bytes:
    parts = name, *(text for pair in labels.items() for text in pair)
    return SEPARATOR.join(part.encode(errors="replace") for part in parts)


def record(kind: bytes, key: bytes, values: bytes) -> bytes:
    return RECORD.pack(kind, len(key), len(values) // 8) + key + values
