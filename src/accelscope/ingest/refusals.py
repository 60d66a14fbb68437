"""Why input is refused. Each refusal is counted, and an example is logged now and then."""

import logging
from collections.abc import Callable
from typing import Literal, get_args

log = logging.getLogger(__name__)

Reason = Literal[
    "malformed",
    "invalid_utf8",
    "unsupported",
    "not_finite",
    "negative_counter",
    "bad_name",
    "reserved_name",
    "bad_label",
    "type_conflict",
    "name_collision",
    "too_large",
    "series_limit",
    "metric_series_limit",
]

_LOG_SECONDS = 60.0
_EXAMPLE_BYTES = 200


class RefusedError(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Refusals:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._quiet_until: dict[Reason, float] = {}
        self.counts: dict[Reason, int] = dict.fromkeys(get_args(Reason), 0)

    def note(self, error: RefusedError, example: bytes, count: int = 1) -> None:
        self.counts[error.reason] += count
        if (now := self._clock()) >= self._quiet_until.get(error.reason, now):
            self._quiet_until[error.reason] = now + _LOG_SECONDS
            shown = example[:_EXAMPLE_BYTES].decode(errors="replace")
            log.warning("Refused %r from an application (%s): %s", shown, error.reason, error)


def decoded(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise RefusedError("invalid_utf8", "expected UTF-8") from None
