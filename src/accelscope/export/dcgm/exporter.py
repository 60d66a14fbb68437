"""Makes dcgm-exporter's metric families from the store's views."""

import logging
import os
import socket
from collections.abc import Iterator, Sequence

from accelscope.config.schema import Dcgm
from accelscope.export.dcgm.counters import choose
from accelscope.export.dcgm.fields import Field
from accelscope.export.dcgm.gaps import GapLog
from accelscope.export.dcgm.parts import Parts
from accelscope.export.dcgm.rows import Row, rows_of
from accelscope.model.device_metrics import COUNTS, SIGNALS
from accelscope.model.metrics import Family, Labels, OpenMetric
from accelscope.model.readings import WantedExtras
from accelscope.store.view import DeviceView

log = logging.getLogger(__name__)

# On a shared GPU these signals are given for each pod, from this attribute of its workloads.
_OF_EACH_POD = {"gpu_utilization": "utilization", "memory_used_bytes": "memory_bytes"}


class Exporter:
    def __init__(self, settings: Dcgm, previous: "Exporter | None" = None) -> None:
        """Reads the counters file, or raises ConfigError. `previous` is what a reload replaces."""
        fields, warnings = choose(settings.counters)
        for warning in warnings:
            log.warning("%s", warning)
        self._settings = settings
        host = os.environ.get("NODE_NAME") or socket.gethostname()
        self._host = os.fsencode(host).decode(errors="replace")
        self._label_fields = [field for field in fields if field.kind == "label"]
        self._metrics = [
            (field, OpenMetric(field.name, field.kind, field.help))
            for field in fields
            if field.kind != "label"
        ]
        signals = frozenset(field.signal for field in fields).difference(SIGNALS, COUNTS)
        self.extras = WantedExtras(signals, settings.clock_events_window)
        self.gaps: GapLog = GapLog(fields, settings, previous.gaps if previous else None)

    def families(self, gpus: Sequence[DeviceView]) -> tuple[Family, ...]:
        rows = [
            self._with_label_fields(row)
            for gpu in gpus
            for row in rows_of(gpu, self._settings, self._host)
        ]
        families = (
            Family(metric, tuple(each for row in rows for each in self._series(field, row)))
            for field, metric in self._metrics
        )
        return tuple(family for family in families if family.series)

    def _with_label_fields(self, row: Row) -> Row:
        labels = row.labels
        for field in self._label_fields:
            if text := row.text(field):
                labels += field.name, text
        return row._replace(labels=labels)

    def _series(self, field: Field, row: Row) -> Iterator[tuple[Labels, float]]:
        for labels, value in self._parts(field, row):
            for job in row.jobs or [()]:
                yield row.labels + labels + job, value

    def _parts(self, field: Field, row: Row) -> Parts:
        if field.split is not None:
            parts = field.split(row.gpu, self._settings)
        elif (value := row.value(field)) is None:
            return []
        else:
            parts = [((), value)]
        if self._settings.shared_gpus and field.signal in _OF_EACH_POD:
            return [*parts, *_of_each_pod(field, row)]
        return [(labels + pod, value) for labels, value in parts for pod in row.pods or [()]]


def _of_each_pod(field: Field, row: Row) -> Iterator[tuple[Labels, float]]:
    for pod, workloads in row.pods.items():
        amounts = [getattr(each, _OF_EACH_POD[field.signal]) for each in workloads]
        # A workload's figures are for all of its instances together.
        spans_more = row.instance and any(len(each.gpu_instances) > 1 for each in workloads)
        if None not in amounts and not spans_more:
            yield pod, round(field.convert(sum(amounts)))
