"""What one child has last said of each GPU, and what that means for the source as a whole."""

import logging
from typing import NamedTuple

from accelscope.model import reasons
from accelscope.model.readings import Status
from accelscope.model.selection import UNUSED_ENTRY_LOG, DeviceSelection, names

log = logging.getLogger(__name__)
unused_entry_log = logging.getLogger(UNUSED_ENTRY_LOG)


class Answer(NamedTuple):
    """A GPU with no problem that is not read is excluded."""

    uuid: str  # empty if it was not opened
    is_read: bool = False
    problem: str | None = None
    status: Status = "ok"


class Roll:
    def __init__(self, count: int, selection: DeviceSelection) -> None:
        self._count = count
        self._selection = selection
        self.answers: dict[int, Answer] = {}

    @property
    def complete(self) -> bool:
        return len(self.answers) == self._count

    @property
    def failure(self) -> str | None:
        """Why nothing is read, if there is a GPU that should be."""
        if any(answer.is_read for answer in self.answers.values()):
            return None
        ordered = sorted(self.answers.items())
        return next((f"gpu {i}: {each.problem}" for i, each in ordered if each.problem), None)

    def note(self, index: int, answer: Answer) -> None:
        before, self.answers[index] = self.answers.get(index), answer
        if answer.problem and not answer.uuid and answer != before:  # the store logs the others
            log.warning("gpu %d cannot be opened: %s", index, answer.problem)
        if before is None and self.complete:
            self._warn_of_unused_entries()

    def note_silence(self) -> None:
        """Stop waiting for first answers or, if all are in, for the next readings."""
        if self.complete:
            silent = {index: each.uuid for index, each in self.answers.items() if each.is_read}
        else:
            silent = {index: "" for index in range(self._count) if index not in self.answers}
        for index, uuid in silent.items():
            self.note(index, Answer(uuid, problem=reasons.NO_ANSWER.text, status="hung"))

    def _warn_of_unused_entries(self) -> None:
        uuids = {index: answer.uuid for index, answer in self.answers.items()}
        for entry in self._selection.include + self._selection.exclude:
            if not any(names(entry, index, uuid) for index, uuid in uuids.items()):
                certain = isinstance(entry, int) or all(uuids.values())
                among = "this machine's GPUs" if certain else "the GPUs that were opened"
                unused_entry_log.warning("devices: %s is not among %s", entry, among)
