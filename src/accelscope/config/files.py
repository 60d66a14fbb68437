"""Reads the small files that users write."""

from pathlib import Path

from accelscope.model.errors import ConfigError


def read_text(path: Path, max_bytes: int, kind: str) -> str:
    """`kind` is what to call the file, such as `a config file`."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise ConfigError(f"{path}: {kind} is at most {max_bytes // 1024} KiB")
    # Text copied from a web page has no-break spaces.
    return data.decode("utf-8-sig", "replace").replace("\xa0", " ")
