"""Follows one child: passes on what it reads, and notices what it does not say."""

import asyncio
import logging
import time

from accelscope.model import agent_metrics, reasons
from accelscope.model.readings import SILENCE_SECONDS
from accelscope.model.selection import DeviceSelection
from accelscope.sources.nvml.messages import (
    Excluded,
    Failed,
    Message,
    Opened,
    Polled,
    Started,
    Turn,
    Unreachable,
    XidEvents,
)
from accelscope.sources.nvml.process import Child
from accelscope.sources.nvml.quarantine import Quarantine
from accelscope.sources.nvml.roll import Answer, Roll
from accelscope.sources.nvml.roster import NAME, Roster

log = logging.getLogger(__name__)

START_SECONDS = 20.0  # without persistence mode, nvmlInit takes seconds for each GPU


class Watch:
    def __init__(self, roster: Roster, selection: DeviceSelection, quarantine: Quarantine) -> None:
        self._roster = roster
        self._sink = roster.sink
        self._selection = selection
        self._quarantine = quarantine
        self._watchdog: asyncio.TimerHandle | None = None
        self._heard_at: dict[int, float] = {}  # of the GPUs that have a thread
        self._busy: set[int] = set()
        self._started_at = time.monotonic()
        self.roll: Roll | None = None  # once the child has started
        self.polled_at: float | None = None

    @property
    def idle(self) -> bool:
        return self.polled_at is not None and not self._busy

    @property
    def read_uuids(self) -> set[str]:
        answers = self.roll.answers.values() if self.roll else ()
        return {answer.uuid for answer in answers if answer.is_read}

    def any_hangs(self, now: float) -> bool:
        return self.roll is None or any(now - t > SILENCE_SECONDS for t in self._heard_at.values())

    def hung_seconds(self, now: float) -> float:
        """For how long nothing has been read, if a hang is why."""
        return now - (self.polled_at or self._started_at) if self.any_hangs(now) else 0.0

    def has_absent(self) -> bool:
        """Whether a GPU is unread that a fresh start of NVML might find."""
        if self.roll is None or not self.roll.complete:
            return False
        problems = [answer for answer in self.roll.answers.values() if answer.problem]
        if any(answer.status == "asleep" for answer in problems):
            return False
        answered = {answer.uuid for answer in self.roll.answers.values()}
        return bool(problems or self._roster.identities.keys() - answered)

    async def follow(self, child: Child) -> Failed | None:
        """Until the child gives up, or dies with no word."""
        self._expect_within(START_SECONDS)
        try:
            while (message := await child.receive()) is not None:
                if isinstance(message, Failed):
                    return message
                self._accept(message)
        finally:
            self._expect_within(None)
        return None

    def _accept(self, message: Message) -> None:
        match message:
            case Polled():
                self._put(message)
            case Turn():
                self._quarantine.note(message)
            case Started(count, version):
                log.info("NVIDIA driver %s has %d GPU(s)", version, count)
                self._roster.driver_started()
                self.roll = Roll(count, self._selection)
                self._heard_at = dict.fromkeys(range(count), time.monotonic())
                self._expect_within(SILENCE_SECONDS)
            case Opened(identity):
                self._roster.add(identity)
            case XidEvents(identity, codes):
                for code in codes:
                    self._sink.put_xid(identity, code, "event")
            case Excluded(index, uuid):
                self._heard(index, Answer(uuid), is_last=True)
            case Unreachable(index, identity, status, reason):
                if identity is not None:
                    self._sink.device_down(identity, status, reason)
                answer = Answer(identity.uuid if identity else "", problem=reason, status=status)
                self._busy.discard(index)
                self._heard(index, answer, is_last=status == "quarantined")

    def _put(self, message: Polled) -> None:
        sink, reading, identity = self._sink, message.reading, message.reading.identity
        sink.put_device(reading)
        sink.watch_xids(identity, None if self._roster.reads_kernel_log else message.events_failure)
        sink.observe(agent_metrics.POLL_DURATION, (NAME,), (message.poll_seconds,))
        for call, seconds in message.call_seconds.items():
            sink.observe(agent_metrics.DRIVER_CALL_DURATION, (call,), seconds)
        self.polled_at = time.monotonic()
        if reading.utilization_percent and not any(reading.utilization_percent.values):
            self._busy.discard(identity.index)
        else:
            self._busy.add(identity.index)
        self._heard(identity.index, Answer(identity.uuid, is_read=True))

    def _heard(self, index: int, answer: Answer, is_last: bool = False) -> None:
        assert self.roll is not None
        self._heard_at[index] = time.monotonic()
        if is_last:
            del self._heard_at[index]
        was_complete, is_news = self.roll.complete, self.roll.answers.get(index) != answer
        self.roll.note(index, answer)
        if not self.roll.complete:
            return  # the first poll ends when all have answered, or at the watchdog's deadline
        if is_news:
            self._roster.report(self.roll)
        if answer.is_read or not was_complete:
            self._expect_within(SILENCE_SECONDS)

    def _expect_within(self, seconds: float | None) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        if seconds is not None:
            self._watchdog = asyncio.get_running_loop().call_later(seconds, self._on_silence)

    def _on_silence(self) -> None:
        if self.roll is None:
            self._roster.all_down("hung", reasons.DRIVER_HANGS.text)
            return
        if not self.roll.complete:
            self._expect_within(SILENCE_SECONDS)
        self.roll.note_silence()
        self._roster.report(self.roll)
