"""Why a profile cannot be read."""

from typing import Literal

from google.protobuf.message import DecodeError

from accelscope.model.errors import ConfigError

Reason = Literal["cut_off", "foreign", "no_xla", "limit", "unreadable"]


class ProfileError(ConfigError):
    """A file is no usable XLA profile. The message is one line, and `reason` its kind."""

    def __init__(self, message: str, reason: Reason = "foreign") -> None:
        super().__init__(message)
        self.reason = reason


def raise_if_a_limit(error: DecodeError) -> None:
    """protobuf reports these as it does bad bytes, and only its text tells them apart."""
    if "alloc" in str(error).lower():
        raise MemoryError from None
    if "depth" in str(error).lower():
        raise ProfileError("nested deeper than the limit of 100 levels", "limit") from None
