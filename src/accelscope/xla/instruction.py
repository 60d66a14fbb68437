"""One operation of an XLA program: what it costs, and how long it took."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

from accelscope.proto import message_class
from accelscope.xla import wire
from accelscope.xla.figures import plausible

Limit = Literal["compute", "memory", "communication", "unknown"]

_MESSAGE = "accelscope.hlo_profile.InstructionInfo"
_PLAIN = ("long_name", "short_name", "category", "profile_index")
_COSTS = ("flop_count", "transcendental_count", "optimal_seconds", "bytes_accessed")


@dataclass(frozen=True, slots=True)
class HloInstructionInfo:
    """Costs and times are totals over all occurrences on all devices. `None` is unknown."""

    long_name: str = ""
    short_name: str = ""
    category: str = ""
    flop_count: float | None = None
    transcendental_count: float | None = None
    bytes_accessed: float | None = None
    optimal_seconds: float | None = None
    """The roofline bound: the longer of FLOPs and bytes, each at the chip's peak."""
    profile_index: int = 0
    program: str = ""
    seconds: float | None = None
    """Measured, without the operations that ran inside it."""
    occurrences: int | None = None
    scope: str = ""
    limit: Limit = "unknown"
    bf16_flop_count: float | None = None
    """As many bf16 FLOPs as would take the chip the same time."""

    @property
    def lost_seconds(self) -> float | None:
        """Time above the roofline bound."""
        if self.seconds is None or self.optimal_seconds is None:
            return None
        return max(0.0, self.seconds - self.optimal_seconds)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "lost_seconds": self.lost_seconds}

    def encode(self, *, delimited: bool = False) -> bytes:
        """XLA's message of this name, which has the first eight fields."""
        fields = {name: getattr(self, name) or None for name in _PLAIN}
        fields |= {name: getattr(self, name) for name in _COSTS}
        if self.bytes_accessed is not None:
            fields["bytes_accessed"] = round(self.bytes_accessed)
        return wire.serialize(message_class(_MESSAGE)(**fields), delimited)

    @classmethod
    def decode(cls, data: wire.Encoded, *, delimited: bool = False) -> Self:
        return cls().merged(data, delimited=delimited)

    def merged(self, data: wire.Encoded, *, delimited: bool = False) -> Self:
        """A copy in which each field that the message has replaces this one's."""
        return replace(self, **given_fields(wire.parse(_MESSAGE, data, delimited)))


def given_fields(message: Any) -> dict[str, Any]:
    fields = {field.name: value for field, value in message.ListFields()}
    if "old_bytes_accessed" in fields:
        fields.setdefault("bytes_accessed", fields.pop("old_bytes_accessed"))
    return fields | {name: plausible(fields[name]) for name in _COSTS if name in fields}
