"""Adds what is new in the public interface to tests/public_interface.txt. It removes nothing.

Each line is a promise that can be kept apart from the others, so that a compatible change, such as
a new optional argument, only adds lines.
"""

import inspect
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import click

import accelscope
import accelscope.client
from accelscope.cli import commands
from accelscope.config.load import settings
from accelscope.config.schema import Histograms
from accelscope.model import diagnosis
from scripts.metrics_reference import declared

PINNED = Path(__file__).resolve().parents[1] / "tests" / "public_interface.txt"


def _signature(name: str, function: Any) -> Iterator[str]:
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    yield f"{name}({', '.join(p.name for p in parameters if p.default is p.empty)})"
    for position, it in enumerate(parameters):
        if it.default is not it.empty:
            place = "keyword" if it.kind is it.KEYWORD_ONLY else position
            yield f"{name}({place}: {it.name}={it.default!r})"


def _python(name: str, thing: Any, is_made_by_users: bool = True) -> Iterator[str]:
    if inspect.isfunction(thing):
        yield from _signature(name, thing)
        return
    yield name
    if not inspect.isclass(thing) or issubclass(thing, Exception):
        return
    if is_made_by_users:
        yield from _signature(name, thing)
    if is_dataclass(thing):
        yield from (f"{name}.{each.name}" for each in fields(thing))
    for member, value in inspect.getmembers(thing):
        is_ours = not member.startswith("_") and not hasattr(tuple, member)
        if is_ours or member in ("__enter__", "__call__"):
            yield from _python(f"{name}.{member}", value)


def _command(name: str, command: click.Command) -> Iterator[str]:
    yield name
    for it in command.params:
        yield from (f"{name} {spelling}" for spelling in (*it.opts, *it.secondary_opts))
    for each in getattr(command, "commands", {}).values():
        yield from _command(f"{name} {each.name}", each)


def promises() -> set[str]:
    found = {f"command {each}" for each in _command("accelscope", commands)}
    for module in accelscope, accelscope.client:
        for name in module.__all__:
            is_made = module is accelscope or name == "Client"
            lines = _python(f"{module.__name__}.{name}", getattr(module, name), is_made)
            found.update(f"python {each}" for each in lines)
    for kind in filter(is_dataclass, vars(diagnosis).values()):
        found.update(f"doctor {kind.__name__}.{each.name}" for each in fields(kind))
    found.update(f"config {key}" for key in settings())
    for name in Histograms.__struct_fields__:
        found.add(f"edges {name} {' '.join(f'{e:g}' for e in getattr(Histograms(), name).edges)}")
    found.update(f"metric {it.name} {it.type} {' '.join(it.labels)}".strip() for it in declared())
    return found


def pinned() -> set[str]:
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | promises())))
