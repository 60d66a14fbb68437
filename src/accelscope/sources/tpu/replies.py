"""From the runtime's replies, which are by device, to a value for each chip."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from accelscope.model import reasons
from accelscope.model.reasons import Reason

MAX_DEVICES = 64


class NoReplyError(Exception):
    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(f"{reason.text}: {detail}" if detail else reason.text)
        self.reason = reason


class Runtime(Protocol):
    async def ask(self, name: str) -> Sequence[Any]:
        """The `Metric` messages of that name. Raises NoReplyError."""

    def close(self) -> None: ...


class NoRuntime:
    def __init__(self, reason: Reason) -> None:
        self._reason = reason

    async def ask(self, name: str) -> Sequence[Any]:
        raise NoReplyError(self._reason)

    def close(self) -> None:
        pass


def by_device(entries: Sequence[Any]) -> dict[int, float]:
    if not entries:
        raise NoReplyError(reasons.TPU_LACKS_METRIC)
    values = {}
    for entry in entries[: MAX_DEVICES + 1]:
        kind = entry.gauge.WhichOneof("value")
        if kind is not None and entry.attribute.value.WhichOneof("attr") == "int_attr":
            values[entry.attribute.value.int_attr] = float(getattr(entry.gauge, kind))
    if len(values) != len(entries) or len(values) > MAX_DEVICES:
        raise NoReplyError(reasons.TPU_GARBAGE)
    return values


def by_chip(values: Mapping[int, float], chips: int, devices_each: int) -> list[list[float]]:
    """Ids can count across the whole slice, so only their order is used.

    A generation with two devices a chip gives some metrics for each device, and some for each chip.
    """
    ordered = [values[key] for key in sorted(values)]
    if len(ordered) not in (chips, chips * devices_each):
        raise NoReplyError(reasons.TPU_UNMATCHED, f"{len(ordered)} devices for {chips} chips")
    step = len(ordered) // chips
    return [ordered[first : first + step] for first in range(0, len(ordered), step)]
