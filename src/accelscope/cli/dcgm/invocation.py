"""Turns dcgm-exporter's arguments and variables into a Config."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from accelscope.cli.dcgm.flags import DEFAULT_COUNTERS, DRA, ENGINE, FLAGS, Flag, is_on
from accelscope.cli.options import FILE_VARIABLE, RUN_FLAGS
from accelscope.config.load import from_environment, from_source, load
from accelscope.config.schema import Config
from accelscope.config.yaml_file import Entry, Section
from accelscope.model.errors import ConfigError

_DEFAULTS = {
    "web.listen_address": ":9400",
    "interval": "30s",
    "dcgm.enabled": True,
    "dcgm.kubernetes": False,
    "dcgm.hpc_jobs": False,
}
_LOOPBACK = re.compile(r"(localhost|127\.[0-9.]+|\[::1\])(:[0-9]+)?|unix://.*")
_OF_A_SERVICE = re.compile(r".*_(SERVICE_HOST|PORT)(_.*)?")  # Kubernetes sets these for each

_CONFIG_FILE = Flag(("config.file",), FILE_VARIABLE, "FILE", lambda value: {})


def _own_flags() -> Iterator[Flag]:
    """Those of `accelscope run`."""

    def same(name: str, key: str, metavar: str | None) -> Flag:
        return Flag((name,), "", metavar, lambda value: {key: value if metavar else is_on(value)})

    for each in RUN_FLAGS:
        yield same(each.spelling.removeprefix("--"), each.key, each.metavar)


_BY_NAME = {name: flag for flag in (*FLAGS, _CONFIG_FILE, *_own_flags()) for name in flag.names}


class _Given(NamedTuple):
    value: str
    origin: str


class Invocation:
    """A flag beats its variable, which beats `ACCELSCOPE_*`, the file and the defaults."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._given = {
            flag: _Given(environment[flag.variable].strip(), flag.variable)
            for flag in (*FLAGS, _CONFIG_FILE)
            if environment.get(flag.variable)
        }
        for flag, given in _parse(arguments):
            self._given.pop(flag, None)  # so that it goes last, and wins
            self._given[flag] = given

    @property
    def notes(self) -> list[str]:
        """What is accepted, and does less than it did."""
        known = {flag.variable for flag in FLAGS}
        notes = [
            f"{name} is unknown to accelscope, and has no effect"
            for name in sorted(self._environment.keys() - known)
            if name.startswith("DCGM_EXPORTER_") and not _OF_A_SERVICE.fullmatch(name)
        ]
        if given := self._given.get(ENGINE):
            notes.append(f"{given.origin} has no effect: this machine's GPUs are read through NVML")
        if given := self._given.get(DRA):
            notes.append(f"{given.origin}: a claim's GPUs have pod labels, and no dra_* labels")
        return notes

    def config(self) -> Config:
        file = self._given.get(_CONFIG_FILE)
        config = load(
            from_source(_DEFAULTS),
            _layer(_BY_NAME["collectors"], _Given(DEFAULT_COUNTERS, "--collectors")),
            from_source(file.value if file else None),
            from_environment(self._environment),
            *(_layer(flag, given) for flag, given in self._given.items()),
        )
        # In a pod the engine is the node's own, whatever its name. Elsewhere it is another machine.
        engine = self._given.get(ENGINE)
        if engine and not (config.dcgm.kubernetes or _LOOPBACK.fullmatch(engine.value)):
            raise ConfigError(
                f"{engine.origin}: not supported: accelscope reads only the machine that it runs on"
            )
        return config


def _layer(flag: Flag, given: _Given) -> Section:
    try:
        settings = flag.meaning(given.value)
    except ValueError as error:
        raise ConfigError(f"{given.origin}={given.value[:80]}: {error}") from None
    return Section(Entry(key, value, given.origin) for key, value in settings.items())


def _parse(arguments: Sequence[str]) -> Iterator[tuple[Flag, _Given]]:
    """As Go does: one dash or two, and a switch takes a value only after `=`."""
    words = iter(arguments)
    for word in words:
        spelled, equals, value = word.partition("=")
        name = spelled.removeprefix("-").removeprefix("-")
        if word == "--":
            continue
        if name == spelled:
            raise ConfigError(f"{word[:80]!r} is not a flag; a switch takes its value after =")
        if (flag := _BY_NAME.get(name)) is None:
            near = get_close_matches(name[:80], _BY_NAME, 1, cutoff=0.8)
            hint = "".join(f"; the nearest is --{each}" for each in near)
            raise ConfigError(f"unknown flag {spelled[:80]!r}{hint}")
        if not equals:
            if (following := next(words, None) if flag.takes else "true") is None:
                raise ConfigError(f"{spelled} needs a value: {flag.takes}")
            value = following
        origin = f"--{flag.names[0]}"
        yield flag, _Given(value.strip(), f"{spelled} ({origin})" if len(name) == 1 else origin)
