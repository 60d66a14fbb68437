"""The agent's side of NVML: keeps a child running, and passes on what it reads."""

import asyncio
import logging
import time
from dataclasses import replace

from accelscope.model import agent_metrics
from accelscope.model.device_metrics import MAX_WATTS
from accelscope.model.readings import SILENCE_SECONDS, Identity, Sink
from accelscope.model.selection import DeviceSelection
from accelscope.sources.nvml.messages import (
    Excluded,
    Failed,
    Message,
    Orders,
    Polled,
    Started,
    Unreachable,
)
from accelscope.sources.nvml.process import Child
from accelscope.sources.nvml.roll import Answer, Roll

log = logging.getLogger(__name__)

START_SECONDS = 20.0  # without persistence mode, nvmlInit takes seconds for each GPU
_FIRST_RETRY_SECONDS = 1.0
_LAST_RETRY_SECONDS = 60.0


class EnergyCounter:
    """Turns the driver's counter into rises, across its resets and across restarts of the child."""

    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None

    def rise(self, joules: float, now: float) -> float:
        last, self._last = self._last, (joules, now)
        if last is None:
            return 0.0
        rise, elapsed = joules - last[0], now - last[1]
        # Messages can queue, so two may arrive closer together than they were read.
        return rise if 0 <= rise <= MAX_WATTS * (elapsed + SILENCE_SECONDS) else 0.0


class NvmlSource:
    name = "nvml"

    def __init__(self, interval_seconds: float, selection: DeviceSelection) -> None:
        self._orders = Orders(interval_seconds, selection)
        self._identities: dict[str, Identity] = {}
        self._energy: dict[str, EnergyCounter] = {}
        self._roll: Roll | None = None  # of the running child, once it has started
        self._failure: Failed | None = None
        self._watchdog: asyncio.TimerHandle | None = None

    async def run(self, sink: Sink) -> None:
        sink.increase(agent_metrics.DRIVER_RESTARTS, (), 0)
        delay = _FIRST_RETRY_SECONDS
        while True:
            began = time.monotonic()
            failure = await self._run_child(sink)
            self._set_failure(sink, failure)
            for identity in self._identities.values():
                sink.device_down(identity, "unavailable", failure.reason)
            if time.monotonic() - began > _LAST_RETRY_SECONDS:
                delay = _FIRST_RETRY_SECONDS
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LAST_RETRY_SECONDS)

    async def _run_child(self, sink: Sink) -> Failed:
        try:
            child = Child(self._orders)
        except OSError as error:
            return Failed(f"cannot start the driver's process: {error}")
        self._roll = None
        self._expect_within(sink, START_SECONDS)
        try:
            while (message := await child.receive()) is not None:
                if isinstance(message, Failed):
                    return message
                self._accept(sink, message)
        finally:
            self._expect_within(sink, None)
            ending = await child.stop()
        sink.increase(agent_metrics.DRIVER_RESTARTS, (), 1)
        return Failed(f"the driver's process died: {ending}")

    def _accept(self, sink: Sink, message: Message) -> None:
        match message:
            case Started(count, version):
                log.info("NVIDIA driver %s has %d GPU(s)", version, count)
                self._roll = Roll(count, self._orders.selection)
                self._expect_within(sink, SILENCE_SECONDS)
            case Polled():
                self._put(sink, message)
                polled = message.reading.identity
                self._heard(sink, polled.index, Answer(polled.uuid, is_read=True))
            case Excluded(index, uuid):
                self._heard(sink, index, Answer(uuid))
            case Unreachable(index, identity, reason):
                if identity is not None:
                    sink.device_down(identity, "lost", reason)
                self._heard(sink, index, Answer(identity.uuid if identity else "", problem=reason))

    def _put(self, sink: Sink, message: Polled) -> None:
        reading, identity = message.reading, message.reading.identity
        self._identities[identity.uuid] = identity
        if message.energy_counter_joules is not None:
            counter = self._energy.setdefault(identity.uuid, EnergyCounter())
            rise = counter.rise(message.energy_counter_joules, time.monotonic())
            reading = replace(reading, energy_joules=rise)
        sink.put_device(reading)
        sink.observe(agent_metrics.POLL_DURATION, (self.name,), (message.poll_seconds,))
        for call, seconds in message.call_seconds.items():
            sink.observe(agent_metrics.DRIVER_CALL_DURATION, (call,), seconds)

    def _heard(self, sink: Sink, index: int, answer: Answer) -> None:
        assert self._roll is not None
        was_complete = self._roll.complete
        self._roll.note(index, answer)
        if not self._roll.complete:
            return  # the first poll ends when all have answered, or at the watchdog's deadline
        self._report_health(sink, self._roll)
        if answer.is_read or not was_complete:
            self._expect_within(sink, SILENCE_SECONDS)

    def _report_health(self, sink: Sink, roll: Roll) -> None:
        reason = roll.failure
        self._set_failure(sink, None if reason is None else Failed(reason))

    def _expect_within(self, sink: Sink, seconds: float | None) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        if seconds is not None:
            self._watchdog = asyncio.get_running_loop().call_later(seconds, self._on_silence, sink)

    def _on_silence(self, sink: Sink) -> None:
        if self._roll is None:
            self._set_failure(sink, Failed("the driver does not answer"))
            return
        if not self._roll.complete:
            self._expect_within(sink, SILENCE_SECONDS)
        self._roll.note_silence()
        self._report_health(sink, self._roll)

    def _set_failure(self, sink: Sink, failure: Failed | None) -> None:
        if failure is not None and failure != self._failure:
            log.log(
                logging.INFO if failure.absent else logging.WARNING,
                "No NVIDIA GPU %s: %s. Serving host metrics only, and retrying in the background.",
                "found" if failure.absent else "can be read",
                failure.reason,
            )
        self._failure = failure
        sink.source_status(self.name, failure.reason if failure else None)
