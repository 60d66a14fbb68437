"""A profile's totals under names that outlast a compilation, from whichever tree it has."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeGuard

from accelscope.xla import trees
from accelscope.xla.node import UNNAMED, Node, operations, split_program, working
from accelscope.xla.profile import Profile


def categories(profile: Profile) -> list[Node]:
    parents = [profile.by_category] if _is_filled(profile.by_category) else _program_nodes(profile)
    return merged(
        replace(node, name=node.instruction.category) if node.instruction else node
        for parent in parents
        for node in working(parent)
    )


def programs(profile: Profile) -> list[Node]:
    """Without their ids. `occurrences` are the runs, where the file has them."""
    return merged(replace(n, name=split_program(n.name)[0]) for n in _program_nodes(profile))


def least_runs(profile: Profile, name: str) -> int:
    """For a file without runs: outside a branch, no operation runs less often than its program."""
    nodes = [node for node in _program_nodes(profile) if split_program(node.name)[0] == name]
    if name == UNNAMED:  # these are not compilations of one function
        nodes = list(trees.longest_first(nodes)[:1])
    return sum(
        min(filter(None, (info.occurrences for _, info in operations(node))), default=0)
        for node in nodes
    )


def merged(nodes: Iterable[Node]) -> list[Node]:
    """One node for each name, longest first."""
    namesakes = defaultdict(list)
    for node in nodes:
        namesakes[node.name].append(node)
    return list(trees.longest_first(trees.parent(*each) for each in namesakes.items()))


def _is_filled(root: Node | None) -> TypeGuard[Node]:
    return root is not None and bool(working(root))


def _program_nodes(profile: Profile) -> list[Node]:
    if _is_filled(profile.by_program):
        return working(profile.by_program)
    return working(trees.by_program([trees.leaf(info) for info in profile.instructions], {}))
