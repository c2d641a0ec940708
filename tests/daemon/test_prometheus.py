"""A real Prometheus scrapes a daemon that a real job feeds."""

import subprocess

import pytest

from deploy.stack import Stack
from tests.deploy.querying import Prometheus
from tests.support.processes import ROOT, eventually, execute, get, torchrun
from trainvitals.protocol.catalogue import TABLES
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.sinks.prometheus import Metrics, RunMetrics

SERVERS = ROOT / ".venv/servers/usr/bin"


@pytest.fixture
def query(daemon, folder):
    with Stack(folder) as stack:
        yield Prometheus(stack.prometheus([daemon.url.removeprefix("http://")])).values


def test_spike_between_two_scrapes_shows_in_a_query(daemon, query):
    eventually(lambda: query("up == 1"))
    variables = {"TRAINVITALS": "1", "TRAINVITALS_ENDPOINT": daemon.endpoint}
    for number in range(3):
        name = f"job{number}"
        execute(*torchrun(2), ROOT / "examples/train.py", "--spike-at=25", TRAINVITALS_RUN=name, **variables)
        eventually(lambda: query(f'trainvitals_step{{run="{name}"}}') == [40])  # noqa: B023
        spike = daemon.run(name).rows("steps")[24]["grad_norm"]
        # Now and then a scrape does land on the one step.
        if query(f'max_over_time(trainvitals_grad_norm{{run="{name}"}}[5m])')[0] < spike / 100:
            break
    else:
        pytest.fail("every spike was scraped directly")

    assert query(f'max_over_time(trainvitals_grad_norm_peak{{run="{name}"}}[5m])') == [pytest.approx(spike)]
    assert query(f'sum(trainvitals_incidents_total{{run="{name}",kind="grad_spike"}})') == [1]
    (total,) = query(f'sqrt(sum(trainvitals_layer_grad_norm{{run="{name}"}} ^ 2))')
    assert total == pytest.approx(daemon.run(name).rows("steps")[-1]["grad_norm"])
    exposed = get(f"{daemon.url}/metrics")
    lint = subprocess.run(
        [SERVERS / "promtool", "check", "metrics"], input=exposed, capture_output=True, text=True
    )
    assert (lint.returncode, lint.stdout, lint.stderr) == (0, "", "")
    assert exposed == get(f"{daemon.url}/metrics"), "a scrape must change nothing"


def test_peak_expires_and_a_finished_run_leaves():
    metrics, run = Metrics(Settings()), RunMetrics()
    metrics.runs["job"] = run
    for now, norm in enumerate([1.0, 9.0, float("nan"), 2.0, 1.5]):
        row = dict.fromkeys(TABLES["steps"]) | {"step": now, "grad_norm": norm, "missing_ranks": []}
        run.observe(1, MergedStep(row), False, now)

    def peak(now):
        samples = run.offer(now, 1).vital
        return next(value for name, _, value in samples if name == "grad_norm_peak")

    assert (peak(100), peak(122)) == (9, 2)
    metrics.drop_finished(100)
    assert "job" in metrics.runs
    metrics.drop_finished(200)
    assert not metrics.runs
