"""Runs the committed dashboards' queries as Grafana's Prometheus data source would."""

import json
import re

from tests.support.needs import ROOT

NAMES = ("fleet", "node", "applications", "workloads")


def dashboard(name):
    return json.loads((ROOT / f"deploy/grafana/dashboards/{name}.json").read_text())


def panels(board):
    """Those in collapsed rows too."""
    return [each for top in board["panels"] for each in top.get("panels", [top])]


class View:
    """A dashboard that is open on the `seconds` up to `end`, with some variables chosen."""

    def __init__(self, server, board, end, seconds, scrape_seconds, **chosen):
        self._server, self._end, self._seconds = server, end, seconds
        self._scrape_seconds = scrape_seconds
        self.values = {"__range": f"{seconds}s", "__range_s": str(seconds)}
        self.options = {}
        for variable in board["templating"]["list"]:
            if variable["type"] == "query":
                name = variable["name"]
                options = self.options[name] = self._options(variable)
                first = variable.get("allValue") or next(iter(options), "")
                self.values[name] = chosen.get(name, first)

    def ask(self, panel, target):
        """The API's whole answer. A graph is taken to be 600 pixels wide."""
        step = max(self._scrape_seconds, self._seconds // panel.get("maxDataPoints", 600))
        window = max(step + self._scrape_seconds, 4 * self._scrape_seconds)
        query = self._fill(target["expr"], __rate_interval=f"{window}s")
        if target["instant"]:
            return self._server.api("query", query=query, time=self._end)
        start = self._end - self._seconds
        return self._server.api("query_range", query=query, start=start, end=self._end, step=step)

    def _fill(self, text, **more):
        values = self.values | more
        # $1 is label_replace's. Grafana leaves alone what is not a variable.
        return re.sub(r"\$\{(\w+)\}|\$(?!\d)(\w+)", lambda it: values[it[1] or it[2]], text)

    def _options(self, variable):
        query = self._fill(variable["query"])
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        found = self._server.api(f"label/{label}/values", **{"match[]": selector})["data"]
        pattern = variable.get("regex", "/(.+)/")[1:-1]
        return sorted(match[1] for each in found if (match := re.search(pattern, each)))
