"""What the config, a `tpu-env` file and the environment each say of the slice."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from accelscope.config.files import read_text
from accelscope.config.schema import Tpu
from accelscope.model.errors import ConfigError
from accelscope.model.tpu_generations import GENERATIONS

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 1 << 20

_MAX_TEXT = 128
_LINE = re.compile(r"(?:export\s+)?[\"']?([\w-]+)[\"']?\s*[:=](.*?)(?:\s#.*)?")
_QUOTES = " \t\xa0\"'\u2018\u2019\u201c\u201d"

Facts = dict[str, int | str]


class Claim(NamedTuple):
    field: str
    value: int | str
    origin: str


def _accelerator_type(text: str) -> Facts:
    match = re.fullmatch(r"(?:tpu[-_ ]?)?([a-z0-9]+)-([1-9]\d{0,5})", text.lower())
    if not match:
        raise ValueError("expected an accelerator type, such as v5litepod-16")
    facts: Facts = {"accelerator_type": text.lower()}
    for generation in GENERATIONS:  # of a newer one, it is not known what the number counts
        if match[1] in generation.type_prefixes:
            chips, odd = divmod(int(match[2]), generation.counted_as)
            if odd:
                raise ValueError(f"expected an even number: {generation.name} counts cores")
            facts |= {"generation": generation.name, "num_chips": chips}
    return facts


def _sides(text: str) -> list[int]:
    sides = re.split(r"\s*[x,*\xd7]\s*", text.lower().strip("[]() "))
    if len(sides) > 4 or not all(re.fullmatch(r"[1-9][0-9]{0,3}", side) for side in sides):
        raise ValueError("expected sizes such as 2x2x4 or 2,2,1")
    return list(map(int, sides))


def _topology(text: str) -> Facts:
    return {"topology": "x".join(map(str, _sides(text))), "num_chips": math.prod(_sides(text))}


def _worker_id(text: str) -> Facts:
    if not re.fullmatch(r"[0-9]{1,5}", text):
        raise ValueError("expected a whole number")
    return {"worker_id": int(text)}


def _hostnames(text: str) -> Facts:
    names = [name.strip() for name in text.split(",") if name.strip()]
    first = {"first_host": _label(names[0])} if len(names) > 1 else {}
    return {"num_hosts": len(names), **first} if names else {}


def _label(text: str) -> str:
    return text[:_MAX_TEXT].encode(errors="replace").decode()


# By the key in a TPU VM's tpu-env. GKE's variables have TPU_ in front.
_KEYS: dict[str, Callable[[str], Facts]] = {
    "ACCELERATOR_TYPE": _accelerator_type,
    "TOPOLOGY": _topology,
    "CHIPS_PER_HOST_BOUNDS": lambda text: {"chips_per_host": math.prod(_sides(text))},
    "HOST_BOUNDS": lambda text: {"num_hosts": math.prod(_sides(text))},
    "WORKER_HOSTNAMES": _hostnames,
    "WORKER_ID": _worker_id,
    "NODE_ID": lambda text: {"name": _label(text)},
    "NAME": lambda text: {"name": _label(text)},
}


def _claims(key: str, text: str, origin: str) -> list[Claim]:
    try:
        facts = _KEYS[key](text) if text else {}
    except ValueError as error:
        raise ConfigError(f"{origin}: {error}, got {text[:60]!r}") from None
    return [Claim(field, value, origin) for field, value in facts.items()]


def from_config(settings: Tpu) -> Iterator[Claim]:
    for key in ("accelerator_type", "topology"):
        yield from _claims(key.upper(), getattr(settings, key) or "", f"tpu.{key}")
    for key in ("chips_per_host", "num_hosts", "worker_id", "slice"):
        if (value := getattr(settings, key)) is not None:
            yield Claim(key, _label(value) if isinstance(value, str) else value, f"tpu.{key}")


def from_file(path: Path) -> list[Claim]:
    """Lines of `KEY: 'value'`, or of `KEY=value`."""
    text = read_text(path, MAX_FILE_BYTES, "a tpu-env file")
    claims = []
    for number, line in enumerate(text.splitlines(), 1):
        if match := _LINE.fullmatch(line.strip()):
            key = match[1].upper().replace("-", "_").removeprefix("TPU_")
            if key in _KEYS:
                claims += _claims(key, match[2].strip(_QUOTES), f"{path}, line {number}, {key}")
    if not claims:
        raise ConfigError(f"{path}: expected UTF-8 lines such as ACCELERATOR_TYPE: 'v4-32'")
    return claims


def from_environment(environment: Mapping[str, str]) -> Iterable[Claim]:
    """A bad variable is only a warning: it is the platform that sets them, not the agent's user."""
    for key in _KEYS:
        try:
            yield from _claims(key, environment.get(f"TPU_{key}", "").strip(), f"TPU_{key}")
        except ConfigError as error:
            log.warning("Ignoring %s", error)
