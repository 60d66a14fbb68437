"""What changed in a step, between a base profile and a new one."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from accelscope.xla import groups, trees
from accelscope.xla.errors import ProfileError
from accelscope.xla.node import UNNAMED, Node, split_program
from accelscope.xla.profile import Profile

_UNSPECIFIC = {"", "GPU", "TPU"}  # all that xprof says of a device


@dataclass(frozen=True)
class Change:
    """Seconds for one step on one device."""

    name: str
    base_seconds: float
    seconds: float

    @property
    def growth_ratio(self) -> float | None:
        return self.seconds / self.base_seconds - 1 if self.base_seconds else None


@dataclass(frozen=True)
class Comparison:
    step_program: str
    base_steps: int
    steps: int
    busy: Change
    total: Change
    categories: list[Change]
    programs: list[Change]
    scopes: list[Change]
    growth_ratio: float
    threshold_ratio: float
    regressed: bool
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


class _Side(NamedTuple):
    profile: Profile
    steps: int
    note: str


def compare(base: Profile, new: Profile, threshold_ratio: float, program: str | None) -> Comparison:
    """A step is one run of `program`: by default, the base's longest."""
    for which, profile in (("the base", base), ("the new profile", new)):
        if not profile.busy_seconds:
            raise ProfileError(f"{which} has no times to compare")
    names = [[node.name for node in groups.programs(each)] for each in (base, new)]
    if not all(names):
        raise ProfileError("a profile with no programs cannot be compared")
    if names.count([UNNAMED]) == 1:
        raise ProfileError("only one profile names its programs: give op profiles by program")
    program = split_program(program)[0] if program else names[0][0]
    before, after = _side("the base", base, program), _side("the new profile", new, program)

    def change(name: str, base_seconds: float | None, seconds: float | None) -> Change:
        return Change(name, (base_seconds or 0) / before.steps, (seconds or 0) / after.steps)

    def changes(group: Callable[[Profile], Iterable[Node]]) -> list[Change]:
        old, now = ({node.name: node.seconds for node in group(each)} for each in (base, new))
        found = (change(name, old.get(name), now.get(name)) for name in old | now)
        return sorted(found, key=lambda each: -abs(each.seconds - each.base_seconds))

    busy = change("busy", base.busy_seconds, new.busy_seconds)
    growth = round(busy.growth_ratio or 0.0, 9)  # else rounding alone could pass a threshold of 0
    notes = [side.note for side in (before, after) if side.note]
    if len({base.device_type, new.device_type} - _UNSPECIFIC) == 2:
        notes.append(f"the devices differ: {base.device_type!r} and {new.device_type!r}")
    return Comparison(
        program,
        before.steps,
        after.steps,
        busy,
        change("total", base.total_seconds, new.total_seconds),
        changes(groups.categories),
        changes(groups.programs),
        changes(_scopes),
        growth,
        threshold_ratio,
        growth > threshold_ratio,
        notes,
    )


def _side(which: str, profile: Profile, program: str) -> _Side:
    programs = {node.name: node for node in groups.programs(profile)}
    if program not in programs:
        known = ", ".join(list(programs)[:5])
        raise ProfileError(f"{which} has no program {program}; give --step-program one of {known}")
    if steps := programs[program].occurrences:
        return _Side(profile, steps, "")
    if steps := groups.least_runs(profile, program):
        return _Side(profile, steps, f"{which} has no count of runs; its operations give {steps}")
    raise ProfileError(f"{which} does not say how often {program} ran")


def _scopes(profile: Profile) -> list[Node]:
    """Operations by JAX scope, since a compilation numbers their names anew."""
    return groups.merged(
        replace(
            trees.leaf(info),
            name=info.scope or f"{split_program(info.program)[0]}/{info.short_name}",
        )
        for info in profile.instructions
    )
