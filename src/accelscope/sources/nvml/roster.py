"""The GPUs that any child has opened, and what the sink is told of them and of the source."""

import logging
from collections import deque

from accelscope.model import agent_metrics, reasons
from accelscope.model.metrics import Point
from accelscope.model.readings import Identity, Sink, Status
from accelscope.sources.custody import Custody
from accelscope.sources.nvml.kernel_log import KernelLog, LoggedXid, Slot, slot_of
from accelscope.sources.nvml.roll import Answer, Roll

log = logging.getLogger(__name__)

NAME = "nvml"

_NOTHING_TO_READ = (reasons.NO_LIBRARY, reasons.NOT_LOADED, reasons.NO_GPU)
_BY_CHOICE = (reasons.PAUSED, reasons.ASLEEP, reasons.STARTING)
_NOT_LISTED = Answer("", problem=reasons.NOT_LISTED.text, status="lost")


class Roster:
    def __init__(self, sink: Sink, kernel_log_path: str | None, custody: Custody) -> None:
        self.sink = sink
        self.identities: dict[str, Identity] = {}
        self._custody = custody
        self._by_slot: dict[Slot, Identity] = {}
        self._kernel_log_path = kernel_log_path
        self._kernel_log: KernelLog | None = None
        self._unclaimed: deque[LoggedXid] = deque(maxlen=256)  # their GPU may yet be opened
        self._failure: str | None = None
        self._unopened: dict[str, str] = {}
        self._listed: int | None = None

    @property
    def reads_kernel_log(self) -> bool:
        return self._kernel_log is not None and self._kernel_log.failure is None

    def driver_started(self) -> None:
        """Only a machine with NVIDIA's driver has its kernel log read."""
        if self._kernel_log is None and self._kernel_log_path is not None:
            self._kernel_log = KernelLog(self._kernel_log_path)
            if failure := self._kernel_log.failure:
                log.info("Xid errors come from NVML's events alone: %s", failure)

    def add(self, identity: Identity) -> None:
        self.identities[identity.uuid] = self._by_slot[slot_of(identity.pci_bus_id)] = identity

    def report(self, roll: Roll) -> None:
        """Tell the sink of the source, and of each known GPU that the child has not reported."""
        answered = {answer.uuid for answer in roll.answers.values()}
        unopened = {i: each for i, each in roll.answers.items() if each.problem and not each.uuid}
        for uuid, identity in self.identities.items():
            if uuid not in answered:
                answer = unopened.pop(identity.index, _NOT_LISTED)
                self.sink.device_down(identity, answer.status, answer.problem or "")
        self._unopened = {f"gpu{i}": answer.problem or "" for i, answer in unopened.items()}
        self._listed = sum(bool(each.is_read or each.problem) for each in roll.answers.values())
        self._set_failure(roll.failure)

    def all_down(self, status: Status, reason: str) -> None:
        for identity in self.identities.values():
            self.sink.device_down(identity, status, reason)
        self._unopened = {}
        self._set_failure(reason)

    def refresh(self) -> None:
        """Call once a tick."""
        if self._kernel_log is not None:
            waiting = [self._unclaimed.popleft() for _ in range(len(self._unclaimed))]
            for xid in (*waiting, *self._kernel_log.read()):
                if identity := self._by_slot.get(xid.slot):
                    self.sink.put_xid(identity, xid.code, "log")
                else:
                    self._unclaimed.append(xid)
        self._put_details()

    def close(self) -> None:
        if self._kernel_log is not None:
            self._kernel_log.close()

    def _put_details(self) -> None:
        points = [Point(agent_metrics.DRIVER_STUCK, (), self._custody.stuck())]
        if self._listed is not None:
            points.append(Point(agent_metrics.DRIVER_GPUS, (), self._listed))
        missing = dict(self._unopened)
        if self._kernel_log is not None and self._kernel_log.failure:
            missing["kernel_log"] = self._kernel_log.failure
        self.sink.source_details(NAME, points, missing)

    def _set_failure(self, reason: str | None) -> None:
        kind = reasons.classify(reason or "")
        if reason not in (None, self._failure) and kind not in _BY_CHOICE:
            log.log(
                logging.INFO if kind in _NOTHING_TO_READ else logging.WARNING,
                "No NVIDIA GPU %s: %s. Serving host metrics only, and retrying in the background.",
                "found" if kind in _NOTHING_TO_READ else "can be read",
                reason,
            )
        self._failure = reason
        self._put_details()
        self.sink.source_status(NAME, reason)
