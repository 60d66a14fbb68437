"""Groups operations into the trees by category and by program."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from accelscope.xla.figures import known_sum, seconds_sum
from accelscope.xla.instruction import HloInstructionInfo
from accelscope.xla.node import Node


def leaf(info: HloInstructionInfo, time_ratio: float | None = None) -> Node:
    return Node(
        info.short_name,
        seconds=info.seconds,
        flops=info.flop_count,
        bf16_flops=info.bf16_flop_count,
        bytes_accessed=info.bytes_accessed,
        occurrences=info.occurrences,
        instruction=info,
        time_ratio=time_ratio,
    )


def parent(name: str, nodes: Iterable[Node]) -> Node:
    children = longest_first(nodes)
    return Node(
        name,
        children,
        seconds_sum(child.seconds for child in children),
        known_sum(child.flops for child in children),
        known_sum(child.bf16_flops for child in children),
        known_sum(child.bytes_accessed for child in children),
        sum(child.occurrences or 0 for child in children) or None,
        time_ratio=known_sum(child.time_ratio for child in children),
    )


def longest_first(nodes: Iterable[Node]) -> tuple[Node, ...]:
    return tuple(
        sorted(nodes, key=lambda n: (-(n.seconds or n.time_ratio or 0), -(n.flops or 0), n.name))
    )


def by_category(leaves: Sequence[Node], name: str = "by_category") -> Node:
    groups = _grouped(leaves, lambda info: info.category)
    return replace(parent(name, (parent(*each) for each in groups.items())), occurrences=None)


def by_program(leaves: Sequence[Node], runs: Mapping[str, int]) -> Node:
    programs = (
        replace(by_category(members, name), occurrences=runs.get(name) or None)
        for name, members in _grouped(leaves, lambda info: info.program).items()
    )
    return replace(parent("by_program", programs), occurrences=None)


def _grouped(
    leaves: Sequence[Node], key: Callable[[HloInstructionInfo], str]
) -> dict[str, list[Node]]:
    groups = defaultdict(list)
    for node in leaves:
        assert node.instruction is not None
        groups[key(node.instruction)].append(node)
    return groups
