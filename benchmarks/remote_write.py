"""Prometheus' remote write 1.0, as far as a benchmark needs it to load history quickly."""

import struct
import urllib.request
from collections.abc import Iterable, Mapping

from google.protobuf import descriptor_pb2, message_factory, text_format

# A series' samples stay bytes, so that many series can share the work of encoding them.
_SCHEMA = """
name: "remote_write.proto" syntax: "proto3"
message_type { name: "Label"
  field { number: 1 name: "name" type: TYPE_STRING }
  field { number: 2 name: "value" type: TYPE_STRING } }
message_type { name: "Sample"
  field { number: 1 name: "value" type: TYPE_DOUBLE }
  field { number: 2 name: "timestamp" type: TYPE_INT64 } }
message_type { name: "Series"
  field { number: 1 name: "labels" label: LABEL_REPEATED type_name: "Label" }
  field { number: 2 name: "samples" label: LABEL_REPEATED type_name: "Sample" } }
message_type { name: "Request"
  field { number: 1 name: "series" label: LABEL_REPEATED type: TYPE_BYTES } }
"""
_MESSAGES = message_factory.GetMessages(
    [text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())]
)
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _encode(message: str, **fields: object) -> bytes:
    return _MESSAGES[message](**fields).SerializeToString()


def _labels(labels: Mapping[str, str]) -> bytes:
    pairs = [{"name": name, "value": value} for name, value in sorted(labels.items()) if value]
    return _encode("Series", labels=pairs)


def _as_snappy(content: bytes) -> bytes:
    """Its length in groups of 7 bits, then one literal: nothing is compressed."""
    size = len(content)
    *low, high = (size >> shift & 127 for shift in range(0, size.bit_length(), 7))
    length = bytes([*(group | 128 for group in low), high])
    return length + struct.pack("<BI", 63 << 2, size - 1) + content


def samples(times_ms: Iterable[int], values: Iterable[float]) -> bytes:
    pairs = zip(times_ms, values, strict=True)
    return _encode("Series", samples=[{"timestamp": at, "value": value} for at, value in pairs])


def send(server_url: str, series: Iterable[tuple[Mapping[str, str], bytes]]) -> None:
    """Takes each series' labels, and what `samples` made for it."""
    message = _encode("Request", series=[_labels(labels) + encoded for labels, encoded in series])
    headers = {"Content-Type": "application/x-protobuf", "Content-Encoding": "snappy"}
    request = urllib.request.Request(f"{server_url}/api/v1/write", _as_snappy(message), headers)
    _opener.open(request, timeout=120).close()
