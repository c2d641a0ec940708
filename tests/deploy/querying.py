"""Asks a real Prometheus what Grafana would ask it."""

import json
import urllib.error
from urllib.parse import urlencode

from tests.support.processes import get
from trainvitals_daemon.deployment.files import dashboards

BOARDS = {board["uid"].removeprefix("trainvitals-"): board for board in dashboards()}


def panels_of(board):
    return [panel for panel in board["panels"] if panel["type"] != "row"]


def panel_named(board, title, kind=None):
    (panel,) = [it for it in panels_of(BOARDS[board]) if it["title"] == title and kind in (None, it["type"])]
    return panel


def queries_of(board):
    targets = [target for panel in panels_of(board) for target in panel["targets"]]
    return [query for query in (*targets, *board["annotations"]["list"]) if "expr" in query]


class Prometheus:
    def __init__(self, address):
        self._url = f"http://{address}/api/v1"

    def ask(self, path, **parameters):
        try:
            return json.loads(get(f"{self._url}/{path}?{urlencode(parameters)}"))["data"]
        except urllib.error.HTTPError as error:
            # 503 means that it is still starting.
            if error.code != 503:
                raise AssertionError(parameters, error.read()) from error
            return {"result": []}

    def values(self, expression):
        return [float(series["value"][1]) for series in self.ask("query", query=expression)["result"]]

    def answer(self, query, run, start, end):
        """Each series as its labels and its points, for a panel's target or an annotation."""
        variables = {"$__range": f"{end - start}s", "$__rate_interval": "8s", "${run:raw}": run}
        expression = query["expr"]
        for name, value in variables.items():
            expression = expression.replace(name, value)
        path, span = (
            ("query", {"time": end})
            if query.get("instant")
            else ("query_range", {"start": start, "end": end, "step": 1})
        )
        return [
            (
                series["metric"],
                [(at, float(value)) for at, value in series.get("values") or [series["value"]]],
            )
            for series in self.ask(path, query=expression, **span)["result"]
        ]
