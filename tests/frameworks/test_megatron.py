"""Megatron-Core in each of its layouts, against the same model whole on one rank."""

import functools
import math
import re

import pytest

from tests.jobs.megatron_gpt import LAYERS
from tests.support.expect import assert_steps, assert_tensors, assert_unharmed

pytestmark = pytest.mark.wide
TRAIN = "megatron_gpt.train"


@pytest.fixture(scope="module")
def expected(lab):
    @functools.cache
    def run(data_ranks, experts):
        return lab.bare("megatron_gpt.expected", data_ranks=data_ranks, experts=experts).results[0]

    return run


def staged(tensors, stages):
    """Each stage numbers its layers from 0."""

    def rename(name):
        if block := re.fullmatch(r"decoder\.layers\.(\d)(.*)", name):
            stage, index = divmod(int(block[1]), LAYERS // stages)
            return f"stage{stage}/decoder.layers.{index}{block[2]}"
        return f"stage{0 if name.startswith('embedding') else stages - 1}/{name}"

    return {
        (step, signal, rename(name) if stages > 1 else name): row
        for (step, signal, name), row in tensors.items()
    }


@pytest.mark.parametrize(
    ("ranks", "data_ranks", "job"),
    [
        (2, 1, {"tensor": 2}),
        (4, 2, {"tensor": 2, "distributed": True}),
        (2, 1, {"pipeline": 2}),
        (2, 1, {"pipeline": 2, "chunks": 2}),
        (2, 2, {"expert": 2, "experts": True, "distributed": True}),
    ],
    ids=["tensor", "tensor-distributed-optimizer", "pipeline", "interleaved", "experts"],
)
def test_layout_gives_the_whole_models_values(lab, expected, ranks, data_ranks, job):
    probed = lab.probed(TRAIN, ranks, **job)
    reference = expected(data_ranks, job.get("experts", False))

    assert_steps(probed, reference)
    assert_tensors(
        probed.tensors(), staged(reference["tensors"], job.get("pipeline", 1) * job.get("chunks", 1))
    )
    assert probed.column("reported_grad_norm") == probed.results[0]["norms"]
    assert probed.column("clipped") == [True] * 3
    assert probed.notes == []
    assert_unharmed(probed, lab.bare(TRAIN, ranks, **job))


def test_tensor_parallel_model_is_recognised_under_a_torch_optimizer(lab, expected):
    probed = lab.probed("megatron_gpt.with_torch_optimizer", 2)

    assert_steps(probed, expected(1, False))
    assert_tensors(probed.tensors(), expected(1, False)["tensors"])
    assert probed.notes == []


@pytest.mark.parametrize(("data_ranks", "job"), [(1, {"pipeline": 2}), (2, {"distributed": True})], ids=str)
def test_master_weights_and_loss_scale(lab, expected, data_ranks, job):
    job = job | {"dtype": "float16", "overflow_at": 2}
    probed = lab.probed(TRAIN, 2, **job)
    reference = expected(data_ranks, False)
    wanted = staged(reference["tensors"], job.get("pipeline", 1))
    rows = probed.tensors()

    assert probed.column("skipped") == [False, True, False]
    norms = [math.nan if norm is None else norm for norm in probed.results[0]["norms"]]
    assert probed.column("grad_norm") == pytest.approx(norms, rel=1e-4, nan_ok=True)
    assert probed.column("loss")[0] == pytest.approx(reference["steps"][0]["loss"], rel=1e-2)
    assert {key for key in rows if key[1] not in ("residual", "update")} == set(wanted)
    assert_tensors(*({key: row for key, row in side.items() if key[0] == 1} for side in (rows, wanted)), 1e-2)
    assert (probed.notes, probed.alerts) == ([], [])
    assert_unharmed(probed, lab.bare(TRAIN, 2, **job))
