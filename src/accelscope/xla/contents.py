"""Reads a file up to a limit, and tells by its contents which kind of profile it is."""

import gzip
import io
import json
import re
import zlib
from pathlib import Path
from typing import Any, Literal

from google.protobuf import json_format

from accelscope.proto import message_class
from accelscope.xla import dump, op_profile, wire
from accelscope.xla.captures import TRACE_SUFFIXES
from accelscope.xla.errors import ProfileError
from accelscope.xla.trace import space

Kind = Literal["trace", "op_profile", "dump"]

MAX_JSON_BYTES = 256 << 20

_FOREIGN = "not an XLA profile: expected an .xplane.pb trace, an op profile or an HLO profile dump"
_FIRST_TAGS = b"\x0a\x12\x1a\x22\x2a"  # of the fields 1 to 5, as messages or text
_JSON_START = re.compile(r'\s*(\{\s*("|\}|$)|\[\s*[\[{"\]])')
_OP_PROFILE_START = re.compile(rb"by_?(category|program)", re.IGNORECASE)


def read(path: Path, max_bytes: int) -> tuple[Kind, Any]:
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise _too_large(max_bytes)
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(b"\x1f\x8b") else raw
            head = file.read(4096)
            if is_json := _is_json(head):
                max_bytes = min(max_bytes, MAX_JSON_BYTES)
            if size > max_bytes:
                raise _too_large(max_bytes)
            data = _read_rest(head, file, max_bytes)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise ProfileError("a gzip file that is cut off or damaged", "cut_off") from None
    except OSError as error:
        raise ProfileError(error.strerror or str(error), "unreadable") from None
    return ("op_profile", _from_json(data)) if is_json else _from_binary(data, path.name)


def _is_json(head: bytes) -> bool:
    """Refuses what its start rules out, before gigabytes of it are read."""
    if not head:
        raise ProfileError("the file is empty", "cut_off")
    start = head.decode(json.detect_encoding(head), "replace")
    if not _JSON_START.match(start):
        if head[0] not in _FIRST_TAGS:
            raise ProfileError(_FOREIGN)
        return False
    if '"traceEvents"' in start:
        raise ProfileError("a timeline for a trace viewer: give the .xplane.pb file beside it")
    if '"total_seconds"' in start:
        raise ProfileError("a report from --json: save a profile with --export to read it again")
    return True


def _too_large(max_bytes: int) -> ProfileError:
    return ProfileError(f"larger than the limit of {max_bytes / 2**20:,.0f} MiB", "limit")


def _read_rest(head: bytes, file: io.BufferedIOBase, max_bytes: int) -> bytes:
    whole = io.BytesIO()
    whole.write(head)
    while block := file.read(1 << 20):  # read(max_bytes) would reserve that much at once
        if whole.tell() + whole.write(block) > max_bytes:
            raise _too_large(max_bytes)
    return whole.getvalue()


def _from_binary(data: bytes, name: str) -> tuple[Kind, Any]:
    """Each of these messages can decode as another, so each is known by a field of its own."""
    message = wire.try_parse(space.MESSAGE, data)
    if message and any(space.PLANE_NAME.match(plane.name) for plane in message.planes):
        return "trace", message
    is_broken = message is None and data.startswith(b"\n")
    if space.PLANE_NAME.search(data[:64]) and data.startswith(b"\n"):
        raise ProfileError("a trace that is cut off", "cut_off")
    message = wire.try_parse(dump.MESSAGE, data)
    if message and message.printer_data.profile_counters_size:
        return "dump", message
    message = wire.try_parse(op_profile.MESSAGE, data)
    if message and _has_a_tree(message):
        return "op_profile", message
    if _OP_PROFILE_START.search(data[:32]) and data[:1] in b'\n"':
        raise ProfileError("an op profile that is cut off", "cut_off")
    if is_broken and name.endswith(TRACE_SUFFIXES):
        raise ProfileError("a trace that is cut off", "cut_off")
    if name.removesuffix(".gz").endswith(".hlo_execution_profile_data") and data.startswith(b"\n"):
        raise ProfileError("an HLO profile dump that is cut off", "cut_off")
    raise ProfileError(_FOREIGN)


def _has_a_tree(message: Any) -> bool:
    return any(root.metrics.ListFields() for root in (message.by_category, message.by_program))


def _from_json(data: bytes) -> Any:
    message = message_class(op_profile.MESSAGE)()
    try:
        if isinstance(tree := json.loads(data, parse_constant=lambda _: "NaN"), dict):
            json_format.ParseDict(tree, message, ignore_unknown_fields=True)
    except json.JSONDecodeError as error:
        is_open = not error.doc.rstrip().endswith("}") and error.msg != "Extra data"
        if is_open or not error.doc[error.pos :].strip():
            raise ProfileError("JSON that is cut off", "cut_off") from None
        raise ProfileError(f"not valid JSON at line {error.lineno}: {error.msg}") from None
    except UnicodeDecodeError:
        raise ProfileError("JSON that is not UTF-8: save it as UTF-8") from None
    except (json_format.ParseError, RecursionError, ValueError, TypeError, OverflowError) as error:
        if isinstance(error, RecursionError) or "too deep" in str(error):
            raise ProfileError("nested deeper than the limit of 100 levels", "limit") from None
        cause = str(error).rpartition("Failed to parse ")[2][:200]
        raise ProfileError(f"not a valid op profile: {cause}") from None
    if not _has_a_tree(message):
        raise ProfileError("JSON that is no op profile: no byCategory or byProgram with metrics")
    return message
