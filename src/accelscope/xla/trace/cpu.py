"""The host's plane, when XLA ran on the CPU: operations among the other events of many threads."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from accelscope.xla.chips import Chip
from accelscope.xla.hlo import opcodes
from accelscope.xla.hlo.program import Program
from accelscope.xla.trace import timeline
from accelscope.xla.trace.planes import Plane, Programs, integer, program_name
from accelscope.xla.trace.tally import Tally, costing

_END = b"end: "


def read(plane: Plane, programs: Programs, tally: Tally) -> None:
    if plane.stat_id("hlo_op") is None:
        return
    events = _Events(plane, programs)
    seen: defaultdict[Program, set[str]] = defaultdict(set)
    for program, name in events.operations:
        seen[program].add(name)
    containers = {
        number
        for number, (program, name) in enumerate(events.operations)
        if _shows_its_body(program, name, seen[program])
    }
    infos = [program.describe(name, scale_precision=False) for program, name in events.operations]
    for intervals in events.by_device():
        spent, covered = timeline.times(intervals, containers)
        # Operations that run at once queue for the same threads, so their own lengths overlap.
        spent |= timeline.shared_times(each for each in intervals if each[2] not in containers)
        tally.add_device(Chip("CPU"), timeline.extent(intervals), covered)
        for number, count in Counter(each[2] for each in intervals).items():
            info = costing(infos[number], 0.0) if number in containers else infos[number]
            tally.add(info, spent[number], count)
    tally.runs.update(program.name for program, _, run_id in events.runs if run_id is not None)


def _shows_its_body(program: Program, name: str, seen: set[str]) -> bool:
    """A small loop is compiled into one kernel, and then has to carry its body's cost."""
    if program.opcode(name) not in opcodes.CONTROL:
        return False
    body = program.body_names(name)
    return body is None or not body.isdisjoint(seen)


class _Events:
    def __init__(self, plane: Plane, programs: Programs) -> None:
        self._plane, self._programs = plane, programs
        self._numbers: dict[tuple[int, int | bytes], int] = {}
        self._started: defaultdict[int, list[tuple[int, int, int, int | None]]] = defaultdict(list)
        self._ends: dict[int | None, int] = {}
        self.operations: list[tuple[Program, str]] = []
        self.runs: set[tuple[Program, int, int | None]] = set()
        wanted = ("hlo_op", "program_id", "device_ordinal", "run_id", "_p", "_c", "correlation_id")
        self._ids = [plane.stat_id(name) for name in wanted]
        self._markers = {n for n, each in plane.metadata.items() if each.name.startswith(_END)}
        for line in plane.lines(""):
            self._take(line)

    def _take(self, line: Any) -> None:
        op_id, program_id, device_id, run_id, producer_id, consumer_id, launch_id = self._ids
        origin = line.timestamp_ns * 1000
        # Most events are the thread pool's. One look settles all with that name and as many stats.
        others: set[tuple[int, int]] = set()
        for event in line.events:
            encoded = event.stats
            if (kind := (event.metadata_id, len(encoded))) in others:
                continue
            stats = {stat.metadata_id: stat for stat in encoded[:]}
            if op_id in stats and launch_id not in stats:  # else it only launched a GPU's kernel
                label = stats[op_id].ref_value or stats[op_id].str_value
                key = _number(stats, program_id) or 0, label
                number = self._numbers.setdefault(key, len(self._numbers))
                if number == len(self.operations):
                    values = self._plane.values(event.stats)
                    program = self._programs[program_name(values)]
                    self.operations.append((program, str(values["hlo_op"])))
                device = _number(stats, device_id) or 0
                start, link = origin + event.offset_ps, _number(stats, producer_id)
                self._started[device].append((start, max(0, event.duration_ps), number, link))
                self.runs.add((self.operations[number][0], device, _number(stats, run_id)))
            elif consumer_id in stats and event.metadata_id in self._markers:
                self._ends[integer(stats[consumer_id])] = origin + event.offset_ps
            else:
                others.add(kind)

    def by_device(self) -> Iterator[list[timeline.Interval]]:
        """An operation that hands its work to the thread pool lasts until its end marker."""
        ends = self._ends
        for started in self._started.values():
            yield sorted(
                (start, min(-length, start - ends.get(link, start)), number)
                for start, length, number, link in started
            )


def _number(stats: dict[int | None, Any], key: int | None) -> int | None:
    return integer(stats[key]) if key in stats else None
