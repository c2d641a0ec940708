"""Detectors fed plain numbers."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jobs import model
from tests.support.streams import alerts, column, healthy, replay, scaled


@pytest.mark.parametrize("noise", [0.01, 0.15, 1.0])
def test_healthy_run_is_quiet_however_noisy(noise):
    assert replay(healthy(5000, noise=noise)) == []


@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(lambda generator, step: generator.gauss(0, 1), id="around zero"),
        pytest.param(lambda generator, step: generator.gauss(2 - step / 500, 0.1), id="through zero"),
        pytest.param(lambda generator, step: generator.expovariate(1), id="one sample a batch"),
        pytest.param(lambda generator, step: 1 + math.sin(step / 40) / 3, id="wandering"),
        pytest.param(lambda generator, step: 0.97**step + 0.01 * (step % 300 == 0), id="blips near zero"),
        pytest.param(lambda generator, step: generator.gauss(-1.5 * 0.99**step, 0.05), id="policy"),
    ],
)
def test_odd_but_healthy_loss_is_quiet(draw):
    generator = random.Random(0)
    assert replay(column("loss", [draw(generator, step) for step in range(3000)])) == []


def train(optimizer_class, rate, steps):
    gpt, rows = model.GPT(), []
    optimizer = optimizer_class(gpt.parameters(), lr=rate)
    for step in range(1, steps + 1):
        inputs, targets = model.batch(step)
        loss = model.cross_entropy(gpt(inputs), targets)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(gpt.parameters(), math.inf)
        rows.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": rate})
        optimizer.step()
        optimizer.zero_grad()
    return rows


@pytest.mark.parametrize(("optimizer", "rate"), [(torch.optim.AdamW, 1e-2), (torch.optim.SGD, 0.1)])
def test_real_job_is_quiet(optimizer, rate):
    assert replay(train(optimizer, rate, 100)) == []


def test_real_job_with_far_too_high_a_rate_is_one_critical_incident():
    assert [found[1:3] for found in replay(train(torch.optim.AdamW, 3.0, 12))] == [("critical", 2)]


@pytest.mark.parametrize("step", [2, 5, 11, 300])
def test_thousandfold_step_is_one_critical_incident(step):
    rows = scaled(healthy(), step, loss=1000, grad_norm=1000)
    assert replay(rows) == [("grad_spike", "critical", step, step, step)]


def test_one_blip_is_a_warning_and_three_escalate():
    assert replay(scaled(healthy(), 200, grad_norm=6)) == [("grad_spike", "warning", 200, 200, 200)]
    rows = scaled(scaled(healthy(noise=0.01), 200, 202, grad_norm=6), 207, grad_norm=6)
    assert replay(rows) == [("grad_spike", "critical", 200, 202, 207)]


def test_climbing_norm_is_critical_at_once_and_dated_from_its_onset():
    rows = scaled(scaled(healthy(noise=0.01), 200, grad_norm=3), 201, grad_norm=8)
    assert replay(rows) == [("grad_spike", "critical", 200, 201, 201)]


def test_frequent_blips_become_a_habit_but_hide_no_large_spike():
    norms = [6.0 if step % 20 == 0 else 1.0 for step in range(1, 1000)] + [100.0]
    found = replay(column("grad_norm", norms))
    assert found[-1][:3] == ("grad_spike", "critical", 1000)
    assert len(found) < 15


def test_nan_neither_blinds_nor_drags_the_baseline():
    rows = scaled(scaled(healthy(), 100, grad_norm=math.nan), 150, loss=math.inf)
    assert replay(scaled(scaled(rows, 200, grad_norm=50), 250, loss=3)) == [
        ("nonfinite", "critical", 100, 100, 100),
        ("nonfinite", "critical", 150, 150, 150),
        ("grad_spike", "critical", 200, 200, 200),
        ("loss_spike", "critical", 250, 250, 250),
    ]


def test_overflow_in_a_log_that_does_not_mark_skips_is_a_warning_until_it_lasts():
    rows = [row | {"skipped": None} for row in healthy()]
    assert replay(scaled(rows, 50, grad_norm=math.inf)) == [("nonfinite", "warning", 50, 50, 50)]
    assert replay(scaled(rows, 50, 55, grad_norm=math.inf)) == [("nonfinite", "critical", 50, 52, 55)]


@pytest.mark.parametrize(("name", "kind"), [("grad_norm", "grad_spike"), ("loss", "loss_spike")])
def test_lasting_level_ends_as_the_new_normal(name, kind):
    rows = column(name, [1.0] * 50 + [30.0 if name == "grad_norm" else 1.4] * 400)
    ((*found, _, end),) = replay(rows)
    assert (*found, end) == (kind, "critical", 51, 251)


def test_zero_and_unknown_norms_are_no_baseline():
    assert replay(column("grad_norm", [0.0] * 20 + [None] * 5 + [1.0] * 20)) == []


@pytest.mark.parametrize("name", ["loss", "partial_loss"])
@pytest.mark.parametrize("level", [-3.0, 3.0])
def test_loss_blip_is_a_warning_and_a_lasting_rise_is_critical(name, level):
    generator = random.Random(0)
    losses = [
        generator.gauss(level, 0.02) + 1.2 * (step == 100 or 200 <= step < 205) for step in range(1, 300)
    ]
    assert replay(column(name, losses)) == [
        ("loss_spike", "warning", 100, 100, 100),
        ("loss_spike", "critical", 200, 202, 204),
    ]


def test_divergence_before_any_baseline():
    losses = [2.0, 1.9, 3.5, 6.0, 9.0, 11.0, 10.0] + [9.5] * 60
    assert replay(column("loss", losses)) == [("divergence", "critical", 3, 7, None)]


def test_slow_divergence_is_dated_back_escalates_and_resolves():
    climb = [row | {"loss": row["loss"] + max(0, row["step"] - 500) / 200} for row in healthy(1500)]
    ((kind, severity, step, raised, end),) = replay(climb + healthy(1600)[1500:])
    assert (kind, severity) == ("divergence", "critical")
    assert 500 < step < 600 < raised < 1100
    assert 1500 <= end < 1505


def test_run_of_skips_is_dated_from_the_first():
    assert replay(column("skipped", [True] * 20 + [False] * 5 + [True] * 9 + [False])) == []
    assert replay(column("skipped", [False] * 5 + [True] * 12)) == [
        ("skipped_steps", "critical", 6, 15, None)
    ]


@pytest.mark.parametrize("factor", [0, 1e-4])
def test_vanished_gradients(factor):
    assert replay(scaled(healthy(), 200, 205, grad_norm=factor)) == []
    found = replay(scaled(healthy(), 200, 250, grad_norm=factor))
    assert found == [("vanishing_gradients", "critical", 200, 209, 250)]


def test_gradients_that_are_zero_from_the_start():
    assert replay(column("grad_norm", [0.0] * 40)) == [("vanishing_gradients", "critical", 1, 32, None)]


def test_fading_gradients_are_a_warning_unless_the_loss_fades_too():
    rows = column("grad_norm", [0.95**step for step in range(400)], loss=2.0)
    assert [found[:2] for found in replay(rows)] == [("vanishing_gradients", "warning")]
    assert replay([row | {"loss": row["grad_norm"]} for row in rows]) == []


COSINE = [round(3e-4 * (1 + math.cos(math.pi * step / 2000)), 6) for step in range(2000)]


@pytest.mark.parametrize(
    ("rates", "first"),
    [
        pytest.param([0.0, 0.1, 0.2, 0.3, 0.3, 0.3], None, id="warm-up"),
        pytest.param(COSINE, None, id="decayed and rounded"),
        pytest.param([0.0] * 5, 1, id="never set"),
        pytest.param([0.1] * 50 + [0.0] * 5, 51, id="cut off"),
        pytest.param(COSINE + [0.0] * 100, COSINE.index(0) + 1, id="schedule too short"),
    ],
)
def test_zero_learning_rate(rates, first):
    expected = [("zero_learning_rate", "critical", first)] if first else []
    assert [found[:3] for found in replay(column("lr", rates))] == expected


def test_frozen_group_and_skipped_warm_up_are_no_zero_rate():
    assert replay(column("lr", [0.0] * 20, **{"lr/1": 0.1})) == []
    assert replay(column("lr", [0.0] * 20, skipped=True)) == []


def timed(seconds, tokens=None):
    counts = tokens or [1000] * len(seconds)
    rows = column("step_seconds", seconds)
    return [row | {"tokens_per_second": n / row["step_seconds"]} for row, n in zip(rows, counts, strict=True)]


@pytest.mark.parametrize(("seconds", "severity"), [(3.4, "warning"), (6.0, "critical")])
def test_lasting_slowdown_is_dated_back_and_resolves(seconds, severity):
    (row,) = alerts(timed([2.0] * 100 + [seconds] * 100 + [2.0] * 50))
    assert (row["kind"], row["severity"], row["step"]) == ("throughput_drop", severity, 101)
    assert 200 <= row["end_step"] <= 202


@pytest.mark.parametrize(("name", "slow"), [("tokens_per_second", 0.2), ("step_seconds", 5.0)])
def test_either_measure_of_speed_is_enough(name, slow):
    found = replay(column(name, [1.0] * 100 + [slow] * 100))
    assert [each[:3] for each in found] == [("throughput_drop", "critical", 101)]


@pytest.mark.parametrize(
    "rows",
    [
        pytest.param(timed([300.0] * 2 + ([2.0] * 40 + [900.0, 60.0]) * 10), id="compilation and pauses"),
        pytest.param(timed([2.0] * 100 + [8.0] * 200, [1000] * 100 + [4000] * 200), id="longer batches"),
        pytest.param(timed([2.0] * 300, [4000] * 100 + [1000] * 200), id="shorter batches"),
        pytest.param(timed(([0.02] * 2000 + [0.1] * 600) * 2), id="a small job with noisy neighbours"),
    ],
)
def test_ordinary_slowness_is_quiet(rows):
    assert replay(rows) == []


NUMBERS = st.none() | st.floats() | st.sampled_from([0.0, 1.0, 1e-320, 1e308])
COLUMNS = ("loss", "partial_loss", "grad_norm", "lr", "step_seconds", "tokens_per_second")


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.fixed_dictionaries(dict.fromkeys(COLUMNS, NUMBERS)), st.integers(1, 25)), max_size=6
    )
)
def test_any_numbers_give_well_ordered_incidents(stretches):
    values = [row for row, length in stretches for _ in range(length)]
    for alert in alerts([row | {"step": step} for step, row in enumerate(values, 1)]):
        last = alert["end_step"] or len(values)
        assert (alert["last_healthy_step"] or 0) < alert["step"] <= alert["raised_step"] <= last
