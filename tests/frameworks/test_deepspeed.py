"""DeepSpeed on two ranks of its CPU accelerator, with nothing but the environment variable."""

import math
import re

import pytest

from tests.jobs.model import GPT
from tests.jobs.reference import expected
from tests.support.expect import assert_steps, assert_tensors, assert_unharmed, describe

pytestmark = pytest.mark.wide
TRAIN = "deepspeed_engine.train"
ACCUMULATED = [2] * 4
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
# Several flat tensors per group, and no parameter kept whole.
STAGE_3 = {"stage": 3, "sub_group_size": 2000, "stage3_param_persistence_threshold": 0}


@pytest.mark.parametrize(
    "zero",
    [
        {"stage": 0},
        {"stage": 1},
        {"stage": 2, "round_robin_gradients": True},
        STAGE_3,
        {"stage": 2} | OFFLOAD,
        STAGE_3 | OFFLOAD,
    ],
    ids=["0", "1", "2", "3", "2-offload", "3-offload"],
)
def test_zero_gives_the_single_process_values(lab, zero):
    probed = lab.probed(TRAIN, 2, zero=zero)
    reference = expected(2, ACCUMULATED)

    assert_steps(probed, reference)
    assert_tensors(probed.tensors(), reference["tensors"])
    assert probed.column("reported_grad_norm") == [row["norm"] for row in probed.results[0]["steps"]]
    assert probed.column("clipped") == [True] * 4
    assert probed.notes == []
    assert_unharmed(probed, lab.bare(TRAIN, 2, zero=zero))


@pytest.mark.parametrize(
    ("stage", "precision", "overflow_at"),
    [(1, "bf16 with fp32 gradients", None), (2, "fp16", 2), (3, "fp16", 2)],
)
def test_low_precision_gives_what_deepspeed_gathers(lab, stage, precision, overflow_at):
    job = {"zero": {"stage": stage}, "precision": precision, "overflow_at": overflow_at}
    probed, gathered = lab.probed(TRAIN, 2, **job), lab.bare(TRAIN, 2, gather=True, **job).results
    rows = {key: row for key, row in probed.tensors().items() if key[:2] != (overflow_at, "grad")}
    by_step = list(zip(*(result["steps"] for result in gathered), strict=True))

    assert_tensors(rows, gathered[0]["tensors"], signals=("grad", "param"))
    assert probed.column("skipped") == [step == overflow_at for step in (1, 2, 3, 4)]
    assert probed.column("loss") == pytest.approx([(one["loss"] + two["loss"]) / 2 for one, two in by_step])
    for step, norm in enumerate(probed.column("grad_norm"), 1):
        parts = [row["norm"] for key, row in gathered[0]["tensors"].items() if key[:2] == (step, "grad")]
        assert (
            math.isnan(norm) if step == overflow_at else norm == pytest.approx(math.hypot(*parts), rel=1e-4)
        )
    unscaled = expected(2, ACCUMULATED)["tensors"][1, "activation_grad", "layers.0"]["norm"]
    assert rows[1, "activation_grad", "layers.0"]["norm"] == pytest.approx(unscaled, rel=1e-2)
    assert probed.alerts == []
    assert [result["state"]["weights"] for result in probed.results] == [
        result["state"]["weights"] for result in gathered
    ]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_without_zero_is_read_from_the_master_copies(lab, precision):
    probed = lab.probed(TRAIN, 2, zero={"stage": 0}, precision=precision)
    reference = expected(2, ACCUMULATED)

    norms = [row["norm"] for row in probed.results[0]["steps"]]

    assert probed.column("step") == [1, 2, 3, 4]
    assert probed.column("grad_norm") == pytest.approx(norms, rel=1e-2)
    for column in ("loss", "grad_norm"):
        assert probed.column(column)[0] == pytest.approx(reference["steps"][0][column], rel=1e-2)
    assert probed.notes == []
    assert set(probed.tensors()) == set(reference["tensors"])


def test_stage_3_shows_frozen_weights_whole(lab):
    rows = lab.probed(TRAIN, 2, zero=STAGE_3, frozen=True).tensors()
    reference = {
        (4, "param", name): describe(GPT().get_parameter(name)) for name in ("embed.weight", "head.gain")
    }

    assert_tensors({key: rows[key] for key in reference}, reference)
    assert (4, "grad", "embed.weight") not in rows


def test_resume_continues_the_engines_count(lab, folder):
    lab.bare(TRAIN, 2, zero={"stage": 2}, save=str(folder))
    resumed = lab.probed(TRAIN, 2, zero={"stage": 2}, resume=str(folder))

    assert_steps(resumed, {"steps": expected(2, ACCUMULATED)["steps"][2:]})


def test_pipeline_engine_gives_the_single_process_values(lab):
    probed = lab.probed("deepspeed_engine.pipeline", 2)
    reference = expected(1, ACCUMULATED)
    numbered = {
        (step, signal, _numbered(name)): row for (step, signal, name), row in reference["tensors"].items()
    }

    assert_steps(probed, reference)
    assert_tensors(probed.tensors(), numbered)
    assert_unharmed(probed, lab.bare("deepspeed_engine.pipeline", 2))


def _numbered(name):
    order = ["embed", "layers.0", "layers.1", "layers.2", "layers.3", "norm", "head"]
    return re.sub(r"^(layers\.\d|\w+)", lambda found: str(order.index(found[0])), name)


def test_optimizer_that_overwrites_gradients_leaves_them_empty_and_says_so(lab):
    probed = lab.probed(TRAIN, 2, zero={"stage": 2}, muon=True)

    assert probed.column("grad_norm") == [None] * 4
    assert probed.column("loss")[0] == pytest.approx(expected(2, ACCUMULATED)["steps"][0]["loss"])
    assert {key[1] for key in probed.tensors()} == {"activation", "activation_grad", "residual"}
    assert any("stay empty" in note for note in probed.notes)
