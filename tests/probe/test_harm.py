"""The trainer cannot tell that the probe is there."""

import pytest

from tests.jobs.reference import expected
from tests.support.expect import assert_steps, assert_unharmed


@pytest.mark.parametrize(
    "job",
    [
        "pickles",
        "captures",
        "encoder_fast_path",
        "odd_outputs",
        "signatures",
        "lifetimes",
        "errors",
        "data_workers",
        "optimizers_with_other_arguments",
    ],
)
def test_same_result_with_and_without_the_probe(lab, job):
    probed = lab.probed(f"harm.{job}")
    assert probed.results == lab.bare(f"harm.{job}").results
    assert probed.attempts or job == "signatures"


@pytest.mark.parametrize("how", ["offloaded", "checkpointed", "reentrant"])
def test_evidence_and_audit_change_no_bit_and_run_no_hook(lab, how):
    probed = lab.probed("harm.watched_closely", settings={"SIGNALS": "default,evidence,audit"}, how=how)
    assert probed.results == lab.bare("harm.watched_closely", how=how).results
    verdicts = {row["operator"]: row["verdict"] for row in probed.run.rows("audit")}
    assert (verdicts["ProdBackward1"], verdicts["aten.mm.default"]) == ("skipped", "pass")
    assert not any(row["identity"] for row in probed.run.rows("inputs"))


def test_nothing_is_kept_alive(lab):
    assert lab.probed("harm.lifetimes").results == [[True] * 5]


def test_odd_outputs_give_right_numbers_or_none(lab):
    rows = lab.probed("harm.odd_outputs").tensors()
    counts = {
        name.removeprefix("blocks."): row["count"]
        for (step, signal, name), row in rows.items()
        if (step, signal) == (1, "activation")
    }
    assert counts == {
        "tuple": 6,
        "dict": 6,
        "dataclass": 6,
        "empty": 0,
        "scalar": 1,
        "meta": None,
        "sparse": 6,
        "fp8": 6,
    }


def test_steps_go_on_after_the_trainers_own_errors(lab):
    assert lab.probed("harm.errors").column("tokens") == [48, 48]


def test_forked_data_workers_are_not_ranks_and_leave_the_link_alone(lab):
    probed = lab.probed("harm.data_workers", env={"RANK": "3", "WORLD_SIZE": "8"})
    (attempt,) = probed.attempts
    assert (attempt.world_size, attempt.steps, attempt.frames_lost) == (1, 4, 0)


def test_training_on_fake_tensors_is_not_a_run(lab):
    assert lab.probed("harm.fake_training").attempts == []


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_probe_on_some_ranks_only_still_alerts(lab, layout):
    probed = lab.probed("harm.some_ranks_only", 2, layout=layout)
    whole = [row["grad_norm"] for row in expected(2, [1] * 14, spike_at=13)["steps"]]

    assert_unharmed(probed, lab.bare("harm.some_ranks_only", 2, layout=layout))
    assert probed.column("missing_ranks") == [[1]] * 14
    assert probed.column("loss") == probed.column("tokens") == [None] * 14
    assert probed.column("grad_norm") == (pytest.approx(whole, rel=1e-4) if layout == "ddp" else [None] * 14)
    assert probed.tensors()[1, "activation", "layers.0"]["count"] is None
    assert probed.tensors("partial_tensors")[1, "activation", "layers.0"]["count"] == 4 * 6 * 16
    assert [(alert["kind"], alert["step"]) for alert in probed.alerts] == [("grad_spike", 13)]


def test_error_inside_the_probe_is_reported_once_and_turns_only_that_part_off(lab):
    probed = lab.probed("harm.broken_part", expect_failures=True)

    assert probed.logs[0].count("turned off 'activation' after ZeroDivisionError") == 1
    assert lab.daemon.metric("probe_errors_total", run=probed.run.name) == 1
    assert_steps(probed, expected(), columns=("loss", "grad_norm"))
    assert "activation" not in {signal for _, signal, _ in probed.tensors()}
    assert_unharmed(probed, lab.bare("gpt.train"))


def test_a_python_override_of_wait_is_reached_through_the_base_class(lab):
    assert lab.probed("harm.python_work").results == [(True, True, ["override"] * 2)]
