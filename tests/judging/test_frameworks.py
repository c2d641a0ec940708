"""Evidence where a pipeline or a framework stands between the script and the weights."""

import pytest
import torch

from tests.jobs.pipeline import MICRO_BATCHES
from tests.judging.conftest import EVIDENCE
from tests.support.expect import assert_unharmed
from trainvitals_daemon.judging.compare import compare
from trainvitals_daemon.judging.presets import Preset
from trainvitals_daemon.judging.verify import verify

pytestmark = pytest.mark.wide


def identities(outcome):
    return [(row["identity"], row["samples"]) for row in outcome.run.rows("inputs")]


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_pipeline_is_the_same_as_one_process(lab, alone, ranks):
    piped = lab.probed("pipeline.train", ranks, EVIDENCE)
    assert identities(piped) == identities(alone)
    comparison = compare(alone.run, piped.run, Preset.different_layout)
    assert comparison.verdict == "same", comparison.message
    assert comparison.compared["evidence"] >= 4 * 53 * 7


@pytest.mark.parametrize(("divides_twice", "expected"), [(False, "pass"), (True, "fail")])
def test_the_reduction_check_allows_a_tied_embedding_and_only_the_schedules_division(
    lab, divides_twice, expected
):
    outcome = lab.probed("pipeline.train", 4, EVIDENCE, tied=True, divides_twice=divides_twice)
    assert {row["grad_divisor"] for row in outcome.run.rows("steps")} == {MICRO_BATCHES}
    (check,) = (it for it in verify(outcome.run, None, 0.01).checks if it.name == "reduction")
    assert check.outcome == expected, (check.message, outcome.notes)


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_is_the_same_as_one_process(lab, stage):
    runs = [lab.probed("deepspeed_engine.train", 2, EVIDENCE, zero={"stage": it}) for it in (0, stage)]
    assert identities(runs[0]) == identities(runs[1]) != []
    comparison = compare(runs[0].run, runs[1].run, Preset.different_layout)
    assert comparison.verdict == "same", comparison.message
    assert comparison.compared["evidence"] >= 4 * 53 * 4
    assert "grad_after_clip" not in {row["stage"] for row in runs[1].run.rows("evidence")}
    assert_unharmed(runs[1], lab.bare("deepspeed_engine.train", 2, zero={"stage": stage}))


def test_megatron_under_tensor_parallelism_is_the_same_as_without(lab):
    runs = [lab.probed("megatron_gpt.train", size, EVIDENCE, tensor=size) for size in (1, 2)]
    assert identities(runs[0]) == identities(runs[1]) != []
    comparison = compare(runs[0].run, runs[1].run, Preset.different_layout)
    assert comparison.verdict == "same", comparison.message


def test_model_weights_are_the_rounded_master_weights(lab):
    outcome = lab.probed("megatron_gpt.train", 2, EVIDENCE, distributed=True, dtype="bfloat16")
    rows = {(it["step"], it["name"], it["stage"]): it for it in outcome.run.rows("evidence")}
    masters = [key[:2] for key in rows if key[2] == "master_after"]
    assert len(masters) > 50
    for key in masters:
        master, weight = rows[*key, "master_after"], rows[*key, "weight_after"]
        assert (master["dtype"], weight["dtype"]) == ("float32", "bfloat16")
        assert torch.tensor(master["values"]).bfloat16().tolist() == weight["values"]
