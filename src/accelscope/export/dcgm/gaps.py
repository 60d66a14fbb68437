"""Names in the log, once each, the fields that were asked for and that a GPU cannot supply."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from accelscope.config.schema import Dcgm
from accelscope.export.dcgm.fields import Field
from accelscope.export.dcgm.rows import Row, rows_of
from accelscope.model import reasons
from accelscope.store.view import DeviceView

log = logging.getLogger(__name__)

_LONGEST_WAIT_TICKS = 32
_PASSING = (reasons.NO_VALUE.code, reasons.STALE.code)


class GapLog:
    def __init__(self, fields: Sequence[Field], settings: Dcgm, previous: "GapLog | None") -> None:
        self._fields = fields
        self._settings = settings
        self._named: set[str] = previous._named if previous else set()
        self._doubted: set[str] = set()  # lacking at the last look, for a reason that may pass
        # After a reload the store has the old readings for a moment, which lack the new fields.
        self._ticks_to_wait = 2 if previous else 0
        self._wait_ticks = 1  # short at first, while GPUs are still being opened

    def tick(self, views: Callable[[], Sequence[DeviceView]]) -> None:
        if self._ticks_to_wait:
            self._ticks_to_wait -= 1
        elif gpus := [gpu for gpu in views() if gpu.is_up]:
            self._look([row for gpu in gpus for row in rows_of(gpu, self._settings, "")])
            self._ticks_to_wait = self._wait_ticks
            self._wait_ticks = min(2 * self._wait_ticks, _LONGEST_WAIT_TICKS)

    def _look(self, rows: Sequence[Row]) -> None:
        groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        doubted, self._doubted = self._doubted, set()
        for field in self._fields:
            if field.name in self._named or not (lacks := dict(self._lacks(field, rows))):
                continue
            whys = dict.fromkeys(lacks.values())
            if field.name in doubted or any(reasons.classify(w).code not in _PASSING for w in whys):
                self._named.add(field.name)
                groups[", ".join(lacks), "; ".join(whys)].append(field.name)
            elif self._wait_ticks == _LONGEST_WAIT_TICKS:
                self._doubted.add(field.name)
        for (models, why), names in groups.items():
            log.warning("Left out on %s: %s (%s)", models, ", ".join(names), why)

    def _lacks(self, field: Field, rows: Sequence[Row]) -> Iterator[tuple[str, str]]:
        """Each model that lacks the field, and why."""
        for row in rows:
            if not (field.split(row.gpu, self._settings) if field.split else row.text(field)):
                it, missing = row.gpu.identity, row.readings(field).missing
                reason = missing.get(field.signal, f"not given by the {it.source} source")
                yield it.model or it.uuid, reason
