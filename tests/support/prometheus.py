"""A real Prometheus 3 on loopback that scrapes the agents it is given."""

import json
import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit

from tests.support.commands import http_get
from tests.support.needs import program
from tests.support.waiting import wait_for


class Prometheus:
    def __init__(self, url):
        self.url = url

    def query(self, expression, at=None):
        """The result as Prometheus' HTTP API gives it."""
        when = {} if at is None else {"time": at}
        return self.api("query", query=expression, **when)["data"]["result"]

    def api(self, path, **parameters):
        return json.loads(http_get(f"{self.url}/api/v1/{path}?{urlencode(parameters)}")[1])

    def value(self, expression, at=None):
        """The value of an expression's one series, or None if it has none."""
        result = self.query(expression, at)
        assert len(result) <= 1, result
        return float(result[0]["value"][1]) if result else None

    def is_ready(self):
        try:
            return bool(http_get(f"{self.url}/-/ready"))
        except HTTPError as error:
            error.close()
            return False


def _minor_version():
    banner = subprocess.check_output([program("prometheus"), "--version"], text=True)
    major, minor = map(int, re.search(r"version (\d+)\.(\d+)", banner).groups())
    assert major == 3, banner
    return minor


def job(name, agent_url, seconds=1, **settings):
    targets = [{"targets": [urlsplit(agent_url).netloc]}]
    return {
        "job_name": name,
        "scrape_interval": f"{seconds}s",
        "static_configs": targets,
        **settings,
    }


@contextmanager
def prometheus(*jobs, native=False, config=None, flags=()):
    """`config` has the keys beside scrape_configs."""
    flags, settings = list(flags), {}
    if _minor_version() >= 8:
        settings["scrape_native_histograms"] = native
    elif native:
        flags.append("--enable-feature=native-histograms")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = {**(config or {}), "scrape_configs": [{**settings, **each} for each in jobs]}
        (folder / "prometheus.yml").write_text(json.dumps(config))
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data",
                 "--web.listen-address=127.0.0.1:0", "--scrape.discovery-reload-interval=100ms",
                 *flags],
                cwd=folder, stderr=log,
            )  # fmt: skip

        def address():
            text = (folder / "log").read_text()
            assert process.poll() is None, text
            return re.search(r'"Listening on".* address=(\S+)', text)

        try:
            server = Prometheus(f"http://{wait_for(address)[1]}")
            wait_for(server.is_ready)
            yield server
        finally:
            process.kill()
            process.wait()


def lint(exposition):
    """What `promtool check metrics` objects to. Empty when it is clean."""
    checked = subprocess.run(
        [program("promtool"), "check", "metrics"], input=exposition, capture_output=True
    )
    return (checked.stdout + checked.stderr).decode() + "failed" * bool(checked.returncode)
