"""Writes the tables in docs/configuration.md from the schema, the flags and config.yaml."""

import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from accelscope.cli.options import RUN_FLAGS
from accelscope.config.load import settings

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "configuration.md"
MARK = "<!-- python -m scripts.config_reference writes the rest of this page. -->\n"

_LINE = re.compile(r"( *)(?:(\w+): *(.*?))? *(?:# (.*))?")


def described() -> Iterator[tuple[str, str, str]]:
    """Each key of config.yaml, its value as written, and the comments above and beside it."""
    path: list[str] = []
    above: list[str] = []
    for line in (ROOT / "config.yaml").read_text().splitlines():
        if (found := _LINE.fullmatch(line)) is None:
            continue
        indent, name, value, comment = found.groups()
        if name is None:
            above = [*above, comment] if comment else []
            continue
        path[len(indent) // 2 :] = [name]
        beside = [f"{comment[0].upper()}{comment[1:]}."] if comment else []
        yield ".".join(path), value, " ".join(above + beside)
        above = []


def _linked(text: str) -> str:
    return re.sub(r"docs/([\w-]+)\.md", r"[\1](\1.md)", text)


def page() -> str:
    flags = {flag.key: f"`{flag.spelling}`" for flag in RUN_FLAGS}
    comments = {key: (value, text) for key, value, text in described()}
    lines = ["", "| Key | Default | Flag | Meaning |", "|---|---|---|---|"]
    for key, (value, text) in comments.items():
        if key in settings() and not key.startswith("histograms."):
            assert text, f"{key} has no comment in config.yaml"
            text = _linked(text).replace("*", r"\*")
            lines.append(f"| `{key}` | `{value}` | {flags.get(key, '')} | {text} |")
    lines += ["", "| `histograms.` + | Of | `edges` | `resolution` | `max_buckets` |"]
    lines.append("|---|---|---|---|---|")
    for name, it in yaml.safe_load((ROOT / "config.yaml").read_text())["histograms"].items():
        edges = ", ".join(f"{edge:g}" for edge in it["edges"])
        of = comments[f"histograms.{name}"][1].removesuffix(".")
        lines.append(f"| `{name}` | {of} | {edges} | {it['resolution']} | {it['max_buckets']} |")
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
