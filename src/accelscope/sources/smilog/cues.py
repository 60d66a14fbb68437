"""When each row of a log plays: on the log's own clock, with its gaps cut out."""

from typing import NamedTuple

import numpy as np

from accelscope.model.readings import longest_hold_seconds
from accelscope.sources.smilog.stretches import Block
from accelscope.sources.smilog.timeline import MAX_HOLD_US, Times

_FIRST_PASS_US = 250_000
_SPACINGS_FOR_A_RATE = 3  # the median of fewer may be a gap


class Cues(NamedTuple):
    times_us: Times  # of every row in a block; they never go back
    hold_us: int  # how long a GPU's row stands for it


class PlayClock:
    """Runs on through all blocks, and through each repeat of the log."""

    def __init__(self) -> None:
        self._played_us = 0
        self._logged_us: int | None = None
        self._usual_us = 0.0

    def rewind(self) -> None:
        self._logged_us = None

    def cues(self, block: Block) -> Cues:
        spacings = [np.diff(block.times_us[stretch.positions]) for stretch in block.stretches]
        enough = _SPACINGS_FOR_A_RATE if self._usual_us else 1
        medians = (float(np.median(each)) for each in spacings if len(each) >= enough)
        self._usual_us = max(medians, default=self._usual_us)
        hold_us = min(int(1e6 * longest_hold_seconds(self._usual_us / 1e6)), MAX_HOLD_US)
        before_us = block.times_us[0] if self._logged_us is None else self._logged_us
        steps = np.diff(block.times_us, prepend=before_us)
        steps[np.abs(steps) > hold_us] = 0
        offsets = np.maximum.accumulate(steps.cumsum().clip(min=0))
        if self._logged_us is None:  # the first rows of all GPUs appear together
            firsts = (int(stretch.positions[0]) for stretch in block.stretches)
            offsets[: 1 + max(row for row in firsts if offsets[row] <= _FIRST_PASS_US)] = 0
        times_us = self._played_us + offsets
        self._played_us, self._logged_us = int(times_us[-1]), int(block.times_us[-1])
        return Cues(times_us, hold_us)
