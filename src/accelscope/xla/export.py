"""Saves a profile as xprof's op profile."""

import gzip
from pathlib import Path

from google.protobuf import json_format

from accelscope.xla.captures import TRACE_SUFFIXES
from accelscope.xla.errors import ProfileError
from accelscope.xla.profile import Profile, to_message


def export(profile: Profile, path: Path) -> None:
    """As JSON for a name that ends in .json or .json.gz, else as binary."""
    name = path.name.lower()
    if name.endswith(TRACE_SUFFIXES):
        raise ProfileError(f"{path} is the name of a trace: an op profile needs another")
    if name.removesuffix(".gz").endswith(".json"):
        roots = filter(None, (profile.by_category, profile.by_program))
        if any(root.time_ratio is not None for root in roots):
            raise ProfileError("xprof's JSON cannot hold shares of time without seconds: use .pb")
        data = json_format.MessageToJson(to_message(profile), indent=None).encode()
    else:
        data = profile.encode()
    try:
        path.write_bytes(gzip.compress(data, mtime=0) if name.endswith(".gz") else data)
    except OSError as error:
        raise ProfileError(f"cannot write {path}: {error.strerror}", "unreadable") from None
