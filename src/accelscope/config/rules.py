"""The rules under `statsd.rules`: settings for the applications' metrics that match a pattern."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from accelscope.config import values
from accelscope.config.values import Parser, list_of
from accelscope.config.yaml_file import Section

RULE_KEYS: dict[str, Parser[Any]] = {
    "match": values.pattern,
    "edges": values.edges,
    "resolution": values.resolution,
    "max_buckets": values.max_buckets,
    "drop_labels": list_of(values.pattern),
    "gauge_deltas": values.switch,
}


class Rule(NamedTuple):
    match: str
    settings: tuple[tuple[str, Any], ...]  # only those that it gives


def rules(value: Any) -> tuple[Rule, ...]:
    return list_of(_rule)([value] if isinstance(value, Section) else value)


def _rule(value: Any) -> Rule:
    if isinstance(value, Section):
        pairs = [(entry.key, entry.value) for entry in value]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        raise ValueError("expected a list of rules, each starting with `- match: NAME`")
    given: dict[str, Any] = {}
    for spelled, setting in pairs:
        key = str(spelled).strip().lower().replace("-", "_")[:80]
        if key not in RULE_KEYS:
            nearest = get_close_matches(key, RULE_KEYS, 1, cutoff=0)[0]
            raise ValueError(f"a rule has the unknown key {key!r}; the nearest is {nearest}")
        if key in given:
            raise ValueError(f"a rule sets {key} twice; start each rule with `- `")
        try:
            given[key] = RULE_KEYS[key](setting)
        except ValueError as error:
            raise ValueError(f"a rule's {key}: {error}") from None
    if "match" not in given or len(given) == 1:
        raise ValueError("expected match and some setting in each rule, with `- ` before the first")
    return Rule(given.pop("match"), tuple(given.items()))
