"""Writes a Config as YAML that loads back to the same Config."""

from operator import attrgetter
from typing import Any

import yaml

from accelscope.config.load import settings
from accelscope.config.rules import RULE_KEYS, Rule
from accelscope.config.schema import Config
from accelscope.config.values import Address, Duration, resolution


def dump(config: Config) -> str:
    flat = {key: _plain(attrgetter(key)(config), parser) for key, parser in settings().items()}
    return yaml.safe_dump(flat, default_flow_style=None, sort_keys=False, width=1000)


def _plain(value: Any, parser: Any) -> Any:
    if isinstance(parser, Duration):
        return f"{value:.10g}s"
    if parser is resolution:
        return "off" if value is None else f"{value:.10g}%"
    if isinstance(value, Rule):
        return {"match": value.match} | {k: _plain(v, RULE_KEYS[k]) for k, v in value.settings}
    if isinstance(value, Address):
        return str(value)
    if isinstance(value, tuple):
        return [_plain(item, None) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
