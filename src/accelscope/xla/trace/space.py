"""One host's trace: picks the planes that hold its operations."""

import re
from typing import Any

from google.protobuf.message import DecodeError

from accelscope.xla.errors import ProfileError, raise_if_a_limit
from accelscope.xla.figures import plausible
from accelscope.xla.trace import cpu, gpu, tpu
from accelscope.xla.trace.planes import Plane, Programs
from accelscope.xla.trace.tally import Tally

MESSAGE = "accelscope.xplane.Space"
PLANE_NAME = re.compile(rb"/device:|/host:|Task Environment")

_DEVICE = re.compile(r"/device:(TPU|GPU):\d+")
_READERS = {"TPU": tpu.read, "GPU": gpu.read}


def read(message: Any, tally: Tally) -> bool:
    """Add the trace to the tally. False if it has no XLA operation."""
    planes = [Plane(each) for each in message.planes]
    programs, before = Programs(planes), tally.additions
    devices = [(match[1], plane) for plane in planes if (match := _DEVICE.fullmatch(plane.name))]
    # Where XLA ran on a device, the host's events that name an operation are only its launches.
    used = [(kind, plane) for kind, plane in devices if plane.has_lines]
    try:
        for kind, plane in used:
            _READERS[kind](plane, programs, tally)
        for plane in planes:
            if plane.name == "/host:CPU" and not used:
                cpu.read(plane, programs, tally)
    except DecodeError as error:
        raise_if_a_limit(error)
        raise ProfileError("a trace that is damaged inside", "cut_off") from None
    for plane in planes:
        if plane.name == "Task Environment":
            stop_ns = plausible(plane.stats.get("profile_stop_time")) or 0
            tally.timestamp = max(tally.timestamp or 0, stop_ns / 1e9) or None
    return tally.additions > before
