"""Runs the `accelscope` command as a user does: in a process of its own."""

import json
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.scrape import Scrape
from tests.support.waiting import wait_for

COMMAND = (sys.executable, "-m", "accelscope")

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def http_get(url, headers=None):
    """The response's headers and body."""
    with _opener.open(urllib.request.Request(url, headers=headers or {}), timeout=20) as response:
        return response.headers, response.read()


def accelscope(*args, env=None, command=COMMAND, **options):
    """Run a command to its end. `env` adds to this process's environment."""
    return subprocess.run(
        [*command, *map(str, args)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )


class RunningAgent:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        self.url = wait_for(self._url)

    @property
    def log(self):
        return self._log_path.read_text()

    def scrape(self):
        return Scrape.of_text(http_get(f"{self.url}/metrics")[1].decode())

    def scrape_when(self, condition, seconds=30):
        """The first scrape that meets the condition."""
        return wait_for(lambda: condition(scrape := self.scrape()) and scrape, seconds)

    def snapshot(self):
        return json.loads(http_get(f"{self.url}/api/v1/snapshot")[1])

    def _url(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"Serving (http://\S+)/metrics", self.log)
        return found and found[1]


@contextmanager
def running(*args, env=None, command=COMMAND, **options):
    """`accelscope run` on a free loopback port."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [*command, "run", "--web.listen-address=127.0.0.1:0", *map(str, args)],
            env={**os.environ, **(env or {})},
            stdout=log,
            stderr=log,
            **options,
        )
        try:
            yield RunningAgent(process, Path(log.name))
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()
