"""From a file or a log folder to a Profile."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelscope.xla import contents, dump, op_profile
from accelscope.xla.captures import find_captures
from accelscope.xla.errors import ProfileError
from accelscope.xla.figures import ratio
from accelscope.xla.profile import Profile
from accelscope.xla.roofline import Peaks
from accelscope.xla.trace import space
from accelscope.xla.trace.tally import Tally

MAX_FILE_BYTES = 2047 << 20  # a protobuf message cannot reach 2 GiB

_BEATEN_BY = 1.05  # a chip can run a little above its nominal clock
_NOTABLE_RATIO = 0.1  # below it are the starts of asynchronous copies, which take next to no time
_NO_XLA = "a trace with no XLA operations: nothing compiled by XLA ran while it was captured"


def load_profile(
    path: str | os.PathLike[str],
    *,
    peak_flops_per_second: float | None = None,
    peak_bytes_per_second: float | None = None,
) -> Profile:
    """Read a trace, an op profile, an HLO profile dump, or the newest capture in a log folder.

    A peak that is given, of one device, replaces the file's own. Raises `ProfileError`.
    """
    given = Peaks(peak_flops_per_second, peak_bytes_per_second)
    peaks = given.over(Peaks())
    if given.count(None) != peaks.count(None):
        raise ValueError("a peak has to be a number from 1 to 1e30")
    if not os.fspath(path):  # an unset variable, which Path would take for the current folder
        raise ProfileError("the path of a profile is empty", "unreadable")
    path = Path(path)
    with suppress(MemoryError):
        return _load(path, peaks)
    raise ProfileError(f"{path}: there is not enough memory to read it", "limit")


def _load(path: Path, peaks: Peaks) -> Profile:
    if not os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises where a parent is closed
        return load_files([path], peaks)
    try:
        captures = find_captures(path)
    except OSError as error:
        raise ProfileError(f"{path}: {error.strerror}", "unreadable") from None
    if not captures:
        raise ProfileError(f"{path}: no .xplane.pb file in this folder or below it")
    capture = captures[0]
    profile = load_files([trace.path for trace in capture.traces], peaks)
    if len(captures) == 1:
        return profile
    note = f"this is the newest of {len(captures)} captures: {capture.folder}"
    return replace(profile, notes=(note, *profile.notes))


def load_files(paths: Sequence[Path], peaks: Peaks, max_bytes: int = MAX_FILE_BYTES) -> Profile:
    """One file of any kind, or a trace from each host. One file is in memory at a time."""
    tally, has_xla = Tally(), False
    for path in paths:
        with _naming(path):
            kind, message = contents.read(path, max_bytes)
            if kind != "trace":
                if len(paths) > 1:
                    raise ProfileError("not a trace, unlike the files beside it")
                read = dump.read if kind == "dump" else _op_profile
                return _doubting_the_peaks(_with_operations(read(message, peaks)))
            if space.read(message, tally):
                has_xla = True
            else:
                tally.notes.append(f"{path.name} has no XLA operations")
            del message
    if not has_xla:
        raise ProfileError(f"{paths[0].parent if paths[1:] else paths[0]}: {_NO_XLA}", "no_xla")
    return _doubting_the_peaks(tally.profile(peaks))


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ProfileError as error:
        raise ProfileError(f"{path}: {error}", error.reason) from None


def _op_profile(message: Any, given: Peaks) -> Profile:
    by_category, by_program, peaks = op_profile.read(message, given)
    return Profile(by_category, by_program, message.device_type, *peaks)


def _with_operations(profile: Profile) -> Profile:
    if not profile.instructions:
        raise ProfileError("a profile with no XLA operations", "no_xla")
    return profile


def _doubting_the_peaks(profile: Profile) -> Profile:
    beaten = sum(
        info.seconds
        for info in profile.instructions
        if info.seconds and (info.optimal_seconds or 0) > info.seconds * _BEATEN_BY
    )
    if (share := ratio(beaten, profile.busy_seconds) or 0) < _NOTABLE_RATIO:
        return profile
    note = (
        f"{share:.0%} of the busy time is in operations that beat their bound: "
        "a peak is too low, or their data was in a cache"
    )
    return replace(profile, notes=(*profile.notes, note))
