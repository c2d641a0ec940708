import json
import math

import numpy as np
import polars as pl
import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from tests.support.processes import trainvitals
from trainvitals_daemon import open_run
from trainvitals_daemon.analysis.schedule import schedule_of
from trainvitals_daemon.analysis.series import read_curves
from trainvitals_daemon.analysis.summary import analyse


@pytest.fixture
def analysed(tmp_path, append):
    def analysed(**columns):
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        run = open_run(append(tmp_path, steps=[{"step": step} | row for step, row in enumerate(rows, 1)]))
        return analyse(run, read_curves(run))

    return analysed


def test_a_real_run_against_pandas(looping, stored):
    found = json.loads(trainvitals("analyze", looping, "--json").stdout, parse_constant=pytest.fail)
    steps, tensors, experts = (stored(looping, table) for table in ("steps", "tensors", "experts"))
    loss, speed = steps["loss"], steps["tokens_per_second"]

    assert [found["loss"][key] for key in ("first", "last", "minimum")] == [*loss.iloc[[0, -1]], loss.min()]
    assert found["grad_norm"]["mean"] == pytest.approx(steps["grad_norm"].mean())
    assert found["throughput"]["tokens_per_second"]["std"] == pytest.approx(speed.std(ddof=0))
    assert (found["learning_rate"]["warmup_steps"], found["learning_rate"]["decay"]) == (6, "cosine")
    assert found["validation"]["gap"] == pytest.approx(steps["val_loss"].iloc[-1] - loss[-20:].mean())
    stream = tensors.query(
        "signal == 'residual' and step == 40 and stack == 'L_level.layers' and part == 'attn'"
    )
    first, last = stream[stream["cycle"].isna()]["token_norm"]
    calls = stream.groupby("cycle")["token_norm"].mean()
    assert found["depth_ratios"][0]["norm_ratio"] == pytest.approx(last / first)
    assert found["cycle_ratios"][0]["norm_ratio"] == pytest.approx(calls[3] / calls[0])
    worst = found["experts"]["routers"][0]
    rows = experts[
        (experts["name"] == worst["name"]) & (experts["cycle"] == worst["cycle"]) & (experts["step"] > 35)
    ]
    counts = torch.tensor(rows["counts"].tolist()).sum(0)
    entropy = torch.distributions.Categorical(counts.double()).entropy() / math.log(4)
    assert (worst["counts"], worst["load_entropy"]) == (counts.tolist(), pytest.approx(entropy.item()))


DECAYS = {
    "linear": lambda it: schedulers.LinearLR(it, 1, 0.1, 700),
    "cosine": lambda it: schedulers.CosineAnnealingLR(it, 1500),
    "exponential": lambda it: schedulers.ExponentialLR(it, 0.995),
    "inverse_sqrt": lambda it: schedulers.LambdaLR(it, lambda step: (101 / (step + 101)) ** 0.5),
    "step": lambda it: schedulers.StepLR(it, 250),
    "constant": lambda it: schedulers.LambdaLR(it, lambda _: 1),
    "other": lambda it: schedulers.PolynomialLR(it, 900, 0.3),
}


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("every", [1, 10])
def test_torchs_schedules_are_named(decay, every):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1e-3)
    scheduler, rates = DECAYS[decay](optimizer), list(np.linspace(0, 1e-3, 101)[:-1])
    for _ in range(900):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    found = schedule_of(pl.DataFrame({"step": range(1, 1001), "lr": rates})[::every])
    assert (found.warmup_steps, found.decay) == (101, decay)
    assert [jump.step for jump in found.jumps] == [351, 601, 851] * (decay == "step")


@pytest.mark.parametrize(
    ("first", "rates", "expected"),
    [
        (1, [1, 2, 3], (None, "rising", [])),
        (500, [3, 3, 3], (None, "constant", [])),
        (1, [1] * 20 + [5] * 20, (0, "step", [21])),
        (1, [*range(100, 70, -1), *range(300, 270, -1)], (0, "linear", [31])),
    ],
)
def test_odd_schedules(first, rates, expected):
    found = schedule_of(pl.DataFrame({"step": range(first, first + len(rates)), "lr": rates}))
    assert (found.warmup_steps, found.decay, [jump.step for jump in found.jumps]) == expected


def test_clipping_is_judged_at_the_jobs_own_threshold(analysed):
    found = analysed(grad_norm=[0.6, 0.7, 0.1, math.nan], clip_threshold=[0.5] * 4)
    assert (found.grad_norm.clipped_share, found.grad_norm.nonfinite_steps) == (pytest.approx(2 / 3), 1)
    assert "67% of steps were clipped" in found.advice[0]


def test_no_threshold_is_assumed(analysed):
    found = analysed(grad_norm=[5, 6], loss=[2, 3.1])
    assert (found.grad_norm.clipped_share, found.advice, found.loss.jumps) == (None, [], [2])


def test_overfitting(analysed):
    validation = [{10: 2.0, 20: 1.5, 30: 1.7, 40: 1.9}.get(step) for step in range(1, 41)]
    found = analysed(loss=np.linspace(3, 1, 40).tolist(), val_loss=validation)
    assert (found.validation.best_step, found.validation.overfitting) == (20, True)


@pytest.mark.parametrize(
    ("columns", "level"),
    [({"loss": [2]}, "unknown"), ({"loss": [math.nan] * 30}, "critical"), ({"lr": [1] * 30}, "unknown")],
)
def test_little_to_go_on_is_not_called_healthy(analysed, columns, level):
    assert analysed(**columns).verdict.level == level


def test_partial_figures_say_so(tmp_path, append):
    text = trainvitals("analyze", append(tmp_path, steps=[{"step": 1, "partial_loss": 2}])).stdout
    assert "Loss (partial)" in text


def test_the_earliest_incident_leads_and_names_stay_text(spiky, append):
    append(spiky, alerts=[{"step": 90, "kind": "straggler", "severity": "warning", "message": "slow"}])
    text = trainvitals("analyze", spiky).stdout
    assert text.index("WARNING straggler") < text.index("CRITICAL grad_spike")
    assert ("[bold red]" in text, "\x1b" in text) == (True, False)


@pytest.mark.parametrize("command", ["analyze", "plot", "report"])
def test_a_run_without_steps_is_one_line(tmp_path, append, command):
    done = trainvitals(command, append(tmp_path), check=False)
    assert (done.returncode, done.stderr) == (1, f"trainvitals: {tmp_path} has no steps yet\n")
