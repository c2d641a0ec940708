"""The dashboards on real runs, with a root and a node daemon both scraped by a real Prometheus."""

import json
import math
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from deploy.stack import Stack
from grafana.source.panels import STATES
from grafana.source.promql import MOST_LINES
from tests.deploy import deep
from tests.deploy.querying import BOARDS, Prometheus, panel_named, panels_of, queries_of
from tests.support.cluster import Cluster
from tests.support.processes import ROOT, environment, eventually, execute, torchrun
from tests.support.ranks import Rank

pytestmark = pytest.mark.wide

MOE, MOE_STEPS = "recurrent-moe", 40
# Each of these means something in PromQL or in a regular expression.
DEEP = 'deep "126" \\ (v1.*|\'}'


class Seen:
    def __init__(self, prometheus, root, start):
        self.prometheus, self.span = prometheus, (start, int(time.time()))
        self._folders = {attempt.run: Path(attempt.folder).name for attempt in root.status().attempts}
        self._root = root

    def rows(self, run, table, step=None):
        rows = self._root.run(self._folders[run]).rows(table)
        return [row for row in rows if step in (None, row["step"])]

    def answer(self, query, run):
        return self.prometheus.answer(query, run, *self.span)

    def number(self, board, title, run=MOE):
        ((_, [(_, value)]),) = self.answer(*panel_named(board, title, "stat")["targets"], run)
        return value

    def frames(self, panel, run):
        """As Grafana's Prometheus data source shapes them."""
        for target in panel["targets"]:
            series = self.answer(target, run)
            if target.get("format") == "table":
                value = f"Value #{target['refId']}" if panel["targets"][1:] else "Value"
                rows = [{"Time": at * 1000, **labels, value: it} for labels, [(at, it)] in series]
                yield from [frame(rows, target)] if rows else []
                continue
            for labels, points in series:
                legend = re.sub(r"{{(\w+)}}", lambda it: labels.get(it[1], ""), target["legendFormat"])  # noqa: B023
                rows = [{"Time": at * 1000, "Value": value} for at, value in points]
                yield frame(rows, target, labels=labels, config={"displayNameFromDS": legend})

    def shown(self, panel, run):
        """The columns of the panel's one frame, after Grafana's own transformations."""
        request = [{"frames": list(self.frames(panel, run)), "transformations": panel["transformations"]}]
        variables = environment(NODE_PATH=str(ROOT / ".venv/servers/npm/node_modules"))
        command = ["node", Path(__file__).with_name("transform.cjs")]
        ((columns,),) = json.loads(
            subprocess.check_output(command, input=json.dumps(request).encode(), env=variables)
        )
        return columns


def frame(rows, target, **of_value):
    def field(name):
        kind = "time" if name == "Time" else "number" if name.startswith("Value") else "string"
        return {"name": name, "type": kind, "values": [row[name] for row in rows]} | (
            of_value if name == "Value" else {}
        )

    return {"refId": target["refId"], "fields": list(map(field, rows[0]))}


@pytest.fixture(scope="module")
def seen():
    with (
        tempfile.TemporaryDirectory(prefix="tv") as name,
        Cluster(Path(name), nodes=1) as cluster,
        Stack(Path(name)) as stack,
    ):
        prometheus = Prometheus(
            stack.prometheus(it.url.removeprefix("http://") for it in cluster.daemons.values())
        )
        eventually(lambda: prometheus.values("sum(up)") == [2])
        start, endpoint = int(time.time()), cluster.daemons[0].endpoint
        probe = {"TRAINVITALS": "1", "TRAINVITALS_ENDPOINT": endpoint}
        example = ROOT / "examples/recurrent_moe"
        execute(
            *torchrun(2),
            f"{example}.py",
            f"--steps={MOE_STEPS}",
            TRAINVITALS_CONFIG=f"{example}.toml",
            **probe,
        )
        execute(sys.executable, deep.__file__, TRAINVITALS_RUN=DEEP, **probe)
        # Its incident stays open, since it does not leave.
        broken = Rank(endpoint, run="broken")
        broken.step(1, (math.nan, 1.0))
        try:
            total = [MOE_STEPS + deep.STEPS + 1] * 2
            eventually(lambda: prometheus.values("sum by (scope) (trainvitals_step offset 2s)") == total)
            yield Seen(prometheus, cluster.root, start)
        finally:
            broken.close()


@pytest.mark.parametrize("board", BOARDS)
def test_every_query_returns_data(seen, board):
    # No real run here has a warning, so that annotation is asked for the other severity.
    queries = [
        it | {"expr": it["expr"].replace('"warning"', '"critical"')} if "name" in it else it
        for it in queries_of(BOARDS[board])
    ]
    assert [it["expr"] for it in queries if not (seen.answer(it, MOE) or seen.answer(it, DEEP))] == []


def test_variable_offers_each_run_once(seen):
    (query,) = [it["query"] for it in BOARDS["overview"]["templating"]["list"] if it["name"] == "run"]
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups()
    series = seen.prometheus.ask("series", **{"match[]": selector})
    assert sorted(labels[label] for labels in series) == ["broken", DEEP, MOE]


@pytest.mark.parametrize(
    ("title", "line", "column"),
    [
        ("Loss", "loss", "loss"),
        ("Gradient norm", "norm", "grad_norm"),
        ("Learning rate", "rate", "lr"),
        ("Throughput", "tokens/s", "tokens_per_second"),
        ("Step time", "time", "step_seconds"),
    ],
)
def test_curve_by_step_is_the_archives(seen, title, line, column):
    panel = panel_named("overview", title, "trend")
    shown, archived = seen.shown(panel, MOE), {row["step"]: row[column] for row in seen.rows(MOE, "steps")}
    steps = shown[panel["options"]["xField"]]

    assert "Time" not in shown
    assert steps == sorted(steps)
    assert steps[0] < steps[-1] == MOE_STEPS
    assert shown[line] == pytest.approx([archived[step] for step in steps])


def test_spike_shows_as_a_peak_a_mark_and_a_row(seen):
    spike = seen.rows(DEEP, "steps", deep.SPIKE)[0]
    shown = seen.shown(panel_named("overview", "Gradient norm", "trend"), DEEP)
    assert shown["peak (merged)"][-1] == pytest.approx(spike["grad_norm"])
    ((labels, points),) = seen.answer(BOARDS["overview"]["annotations"]["list"][0], DEEP)
    (alert,) = seen.rows(DEEP, "alerts")
    assert labels == {"run": DEEP, "kind": alert["kind"]}
    assert points[-1][1] / 1000 == pytest.approx(spike["time"], abs=10)
    listed = seen.shown(panel_named("overview", "Incidents"), DEEP)
    assert (listed["kind"], listed["Raised"]) == ([alert["kind"]], [1])


def test_health_at_a_glance(seen):
    states = [STATES[seen.number("overview", "Health", run)][0] for run in (MOE, "broken", "no such run")]
    assert states == ["Healthy", "Critical", "Not reporting"]
    assert STATES[seen.number("overview", "Health", DEEP)][0] in ("Critical", "Recovered")


def test_126_layers_are_in_order_and_no_panel_is_crowded(seen):
    places = [f"{layer:03}" for layer in range(deep.LAYERS)]
    bars = seen.shown(panel_named("layers", "Gradient norm by depth"), DEEP)
    blocks = {
        row["name"]: row["grad_norm"] for row in seen.rows(DEEP, "groups", deep.STEPS) if not row["part"]
    }
    assert bars["place"] == places
    assert bars["Gradient norm by depth"] == pytest.approx([blocks[str(int(place))] for place in places])
    for panel in panels_of(BOARDS["layers"]):
        series = [labels for target in panel["targets"] for labels, _ in seen.answer(target, DEEP)]
        if panel["type"] == "heatmap":
            assert [labels["place"] for labels in series] == places
        elif panel["type"] == "timeseries":
            assert len(series) <= MOST_LINES, panel["title"]


def test_experts_and_ranks_are_the_archives(seen):
    routers = [row for row in seen.rows(MOE, "experts", MOE_STEPS) if row["cycle"] is None]
    assert seen.number("experts", "Least even load") == pytest.approx(
        min(it["load_entropy"] for it in routers)
    )
    busiest = seen.shown(panel_named("experts", "Busiest"), MOE)["Load over the mean"]
    assert max(busiest) == pytest.approx(max(row["max_over_mean"] for row in routers))
    listed = seen.shown(panel_named("ranks", "Latest step"), MOE)
    assert sorted(listed["rank"]) == ["0", "1"]
    for row in seen.rows(MOE, "ranks", MOE_STEPS):
        at = listed["rank"].index(str(row["rank"]))
        work = [row[f"{phase}_seconds"] for phase in ("data", "forward", "backward", "optimizer")]
        assert (listed["own work"][at], listed["forward"][at]) == pytest.approx((sum(work), work[1]))


def test_nothing_is_counted_twice(seen):
    assert seen.prometheus.values("count(trainvitals_step)") == [6]
    assert seen.number("fleet", "Runs") == 3
    assert seen.number("experts", "Routers") == 2
    assert seen.number("overview", "Non-finite steps", "broken") == 1
    runs = seen.shown(panel_named("fleet", "Runs", "table"), "")
    assert sorted(zip(runs["run"], runs["Step"], strict=True)) == [
        ("broken", 1),
        (DEEP, deep.STEPS),
        (MOE, MOE_STEPS),
    ]
