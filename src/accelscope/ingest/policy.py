"""What the config's rules say about one metric."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from accelscope.config.rules import Rule
from accelscope.config.schema import Buckets
from accelscope.ingest.names import cleaned_pattern


class Policy(NamedTuple):
    buckets: Buckets
    drops: Callable[[str], object] | None
    gauge_deltas: bool | None


def _matcher(patterns: Iterable[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns))).match


class Policies:
    """Each setting comes from the first matching rule that has it. Labels to drop add up."""

    def __init__(self, rules: Sequence[Rule], buckets: Buckets) -> None:
        self._rules = [(_matcher([rule.match]), rule) for rule in rules]
        self._buckets = buckets

    def of(self, *names: str) -> Policy:
        rules = [rule for matches, rule in self._rules if any(map(matches, names))]
        settings: dict[str, Any] = {}
        for rule in reversed(rules):
            settings.update(rule.settings)
        own = (
            settings.get(name, getattr(self._buckets, name)) for name in Buckets.__struct_fields__
        )
        dropped = [each for rule in rules for each in dict(rule.settings).get("drop_labels", ())]
        drops = _matcher(map(cleaned_pattern, dropped)) if dropped else None
        return Policy(Buckets(*own), drops, settings.get("gauge_deltas"))
