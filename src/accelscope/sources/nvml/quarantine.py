"""Works out which GPU crashes the library."""

import logging

from accelscope.sources.nvml.messages import Turn

log = logging.getLogger(__name__)

_WATCH_SECONDS = 3600.0


class Quarantine:
    """After a crash the GPUs take turns. One that crashes it again in its turn is set aside."""

    def __init__(self) -> None:
        self.indexes: set[int] = set()
        self._watch_until = 0.0
        self._in_driver: list[int] = []
        self._resumes = 0

    def forget_before(self, resumes: int) -> None:
        """Call as a supervisor starts. A `resume` since the last gives each GPU a new chance."""
        self._in_driver = []
        if resumes != self._resumes:
            self.indexes, self._watch_until, self._resumes = set(), 0.0, resumes

    def take_turns_seconds(self, now: float) -> float:
        return max(0.0, self._watch_until - now)

    def note(self, turn: Turn) -> None:
        if turn.begins:
            self._in_driver.append(turn.index)
        else:
            self._in_driver.remove(turn.index)

    def child_ended(self, crashed: bool, now: float) -> bool:
        """True if a GPU is set aside."""
        inside, self._in_driver = self._in_driver, []
        if not crashed:
            return False
        self._watch_until = now + _WATCH_SECONDS
        if not inside:
            return False
        # Any earlier one had outstayed its turn, and more likely hangs. A trial undoes a mistake.
        log.warning("gpu %d is set aside: reading it crashes the NVIDIA library", inside[-1])
        self.indexes.add(inside[-1])
        return True
