"""Runs blocking jobs on one thread, and adds a thread whenever a job holds up the others."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

PATIENCE_SECONDS = 0.02
MAX_THREADS = 64


class Outcome(NamedTuple):
    value: Any  # what the job returned, or the exception that it raised
    seconds: float


class Runner:
    """Its threads are daemons: a read that hangs in the kernel must not hold up the exit."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[Callable[[], Any], Callable[[Outcome], None]]] = deque()
        self._finished: deque[tuple[Callable[[Outcome], None], Outcome]] = deque()
        self._threads: list[threading.Thread] = []
        self._taken_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, job: Callable[[], Any], then: Callable[[Outcome], None]) -> None:
        """Queue a job. `then` is called on the loop."""
        self._waiting.append((job, then))

    def start(self) -> None:
        """Begin on what was submitted."""
        if self._waiting and self._timer is None:
            self._taken_at = 0.0
            self._watch()

    def close(self) -> None:
        self._waiting.clear()
        if self._timer is not None:
            self._timer.cancel()

    def _watch(self) -> None:
        self._timer = None
        busy = bool(self._waiting)
        if busy and time.monotonic() - self._taken_at >= PATIENCE_SECONDS:
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            if len(self._threads) < MAX_THREADS:
                thread = threading.Thread(target=self._work, name="accelscope-host", daemon=True)
                thread.start()
                self._threads.append(thread)
        if busy:
            self._timer = self._loop.call_later(PATIENCE_SECONDS, self._watch)
        self._deliver()

    def _deliver(self) -> None:
        while self._finished:
            then, outcome = self._finished.popleft()
            then(outcome)

    def _work(self) -> None:
        while True:
            try:
                job, then = self._waiting.popleft()
            except IndexError:
                break
            self._taken_at = start = time.monotonic()
            try:
                value = job()
            except Exception as error:  # noqa: BLE001 - a worker's boundary
                value = error
            self._finished.append((then, Outcome(value, time.monotonic() - start)))
        with suppress(RuntimeError):  # the loop has closed while a read hung
            self._loop.call_soon_threadsafe(self._deliver)
