"""Reads a YAML file into keys and text, keeping the line of each key.

Scalars stay text and the setting's own parser reads them, so YAML's guesses (`12:30` as 750,
`no` as false) never apply. A repeated key is kept, for the caller to refuse.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from accelscope.model.errors import ConfigError

MAX_BYTES = 256 * 1024
_MAX_DEPTH = 8
_MAX_NODES = 20_000  # aliases can expand a small file without bound


class Entry(NamedTuple):
    key: str
    value: Any
    origin: str  # for messages: a file and line, a flag, a variable


class Section(tuple[Entry, ...]):
    """A mapping's entries, in order."""

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{entry.key}: ..." for entry in self) + "}"


def read(path: Path) -> Section:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path}: a config file is at most {MAX_BYTES // 1024} KiB")
        # Text copied from a web page has no-break spaces.
        source = data.decode("utf-8-sig", "replace").replace("\xa0", " ")
        root = yaml.compose(source, yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise ConfigError(f"{path}, line {line}: not valid YAML: {error.problem}{hint}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path}: not text; save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply") from None
    top = None if root is None else _plain(root, path, iter(range(_MAX_NODES)), 0)
    if top is not None and not isinstance(top, Section):
        raise ConfigError(f"{path}: expected lines of `key: value`, with a space after the colon")
    return top or Section()


def _plain(node: yaml.Node, path: Path, budget: Iterator[int], depth: int) -> Any:
    if depth > _MAX_DEPTH or next(budget, None) is None:
        raise ConfigError(f"{path}: nested too deeply, or more than {_MAX_NODES} values")
    if isinstance(node, yaml.MappingNode):
        return Section(
            Entry(
                str(_plain(key, path, budget, depth + 1)),
                _plain(value, path, budget, depth + 1),
                f"{path}, line {key.start_mark.line + 1}",
            )
            for key, value in node.value
        )
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, path, budget, depth + 1) for item in node.value]
    return None if node.tag.endswith(":null") else node.value
