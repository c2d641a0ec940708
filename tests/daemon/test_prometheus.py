"""A real Prometheus scrapes a daemon that a real job feeds."""

import contextlib
import json
import subprocess
import urllib.parse

import pytest

from tests.support.processes import ROOT, eventually, execute, free_port, get, torchrun
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.sinks.prometheus import Metrics, RunMetrics

SERVERS = ROOT / ".venv/servers/usr/bin"


@pytest.fixture
def query(daemon, folder):
    target = {
        "job_name": "trainvitals",
        "static_configs": [{"targets": [daemon.url.removeprefix("http://")]}],
    }
    (folder / "prometheus.yml").write_text(
        json.dumps({"global": {"scrape_interval": "2s"}, "scrape_configs": [target]})
    )
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}/tsdb",
        f"--web.listen-address={address}",
    ]

    def ask(expression):
        with contextlib.suppress(OSError):
            answer = json.loads(get(f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"))
            return [float(series["value"][1]) for series in answer["data"]["result"]]
        return []

    with subprocess.Popen([SERVERS / "prometheus", *flags], stderr=subprocess.DEVNULL) as server:
        try:
            yield ask
        finally:
            server.terminate()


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
    metrics, run = Metrics(), RunMetrics()
    metrics.runs["job"] = run
    for now, norm in enumerate([1.0, 9.0, float("nan"), 2.0, 1.5]):
        run.observe(1, MergedStep({"step": now, "grad_norm": norm, "skipped": False}), False, now)

    def peak(now):
        samples = run.samples(now)
        return next(value for name, _, value in samples if name == "grad_norm_peak")

    assert (peak(100), peak(122)) == (9, 2)
    metrics.drop_finished(100)
    assert "job" in metrics.runs
    metrics.drop_finished(200)
    assert not metrics.runs
