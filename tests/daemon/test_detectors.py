"""Detectors fed plain numbers."""

import math
import random
import re

import pytest

from tests.support.processes import ROOT
from trainvitals_daemon.detectors.incidents import Incidents
from trainvitals_daemon.merge.step import MergedStep


def replay(norms):
    incidents, latest = Incidents(), {}
    for step, norm in enumerate(norms, 1):
        for event in incidents.observe(MergedStep({"step": step, "grad_norm": norm})):
            latest[event.row["kind"], event.row["step"]] = event.row
    return [
        tuple(row[key] for key in ("kind", "severity", "step", "raised_step", "end_step"))
        for row in latest.values()
    ]


def healthy(steps=400, noise=0.15, **factors):
    generator = random.Random(0)
    norms = [(1 + 5 / step) * generator.lognormvariate(0, noise) for step in range(1, steps + 1)]
    return [norm * factors.get(f"at{step}", 1) for step, norm in enumerate(norms, 1)]


@pytest.mark.parametrize("noise", [0.01, 0.15, 1.0])
def test_healthy_run_is_quiet_however_noisy(noise):
    assert replay(healthy(5000, noise)) == []


@pytest.mark.parametrize("step", [2, 5, 11, 300])
def test_thousandfold_step_is_one_critical_incident(step):
    assert replay(healthy(**{f"at{step}": 1000})) == [("grad_spike", "critical", step, step, step)]


def test_one_blip_is_a_warning_and_three_escalate():
    assert replay(healthy(at200=6)) == [("grad_spike", "warning", 200, 200, 200)]
    assert replay(healthy(at200=6, at201=6, at202=6, at207=6)) == [("grad_spike", "critical", 200, 202, 207)]


def test_nan_neither_blinds_nor_drags_the_baseline():
    assert replay(healthy(at100=math.nan, at150=math.inf, at200=50)) == [
        ("nonfinite", "critical", 100, 100, 100),
        ("nonfinite", "critical", 150, 150, 150),
        ("grad_spike", "critical", 200, 200, 200),
    ]


def test_lasting_level_ends_as_the_new_normal():
    assert replay([1.0] * 50 + [30.0] * 400) == [("grad_spike", "critical", 51, 51, 251)]


def test_zero_and_unknown_norms_are_no_baseline():
    assert replay([0.0] * 20 + [None] * 5 + [1.0] * 20) == []


def test_healthy_gpt2_run_has_no_critical_incident():
    log = ROOT.parent / "shared/data/logs/llmc/main.log"
    if not log.exists():
        pytest.skip("the public llm.c log is not here")
    norms = [float(norm) for norm in re.findall(r"norm:(\S+)", log.read_text())]
    found = replay(norms)
    assert len(norms) > 19_000
    assert len(found) <= 5
    assert {severity for _, severity, *_ in found} <= {"warning"}
