"""After a crash, lets one GPU's thread into the driver at a time, and tells the agent which."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from accelscope.sources.nvml.messages import Message, Turn


class Turns:
    def __init__(self, seconds: float, send: Callable[[Message], None]) -> None:
        self._until = time.monotonic() + seconds
        self._send = send
        self._changed = threading.Condition()
        self._holder: int | None = None
        self._since = 0.0

    @contextmanager
    def take(self, index: int, patience_seconds: float) -> Iterator[None]:
        """A turn that has lasted longer than the patience is taken away, since it may hang."""
        if time.monotonic() >= self._until:
            yield
            return
        with self._changed:
            while self._holder is not None:
                if (left := self._since + patience_seconds - time.monotonic()) <= 0:
                    break
                self._changed.wait(left)
            self._holder, self._since = index, time.monotonic()
        self._send(Turn(index, begins=True))
        try:
            yield
        finally:
            self._send(Turn(index, begins=False))
            with self._changed:
                if self._holder == index:
                    self._holder = None
                    self._changed.notify_all()
