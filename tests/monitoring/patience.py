"""Checks of a Prometheus that scrapes each second, on a machine that may be busy."""

import time
from contextlib import suppress


def eventually(check, server, seconds=20):
    """A scrape that misses its 1 s takes a node's series away until the next."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(AssertionError, KeyError, ValueError):  # the last two: an empty result
            return check(server)
    return check(server)
