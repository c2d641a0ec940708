"""Every layout, on real gloo ranks, against one float64 process."""

import re

import pytest

from tests.jobs.pipeline import MICRO_BATCHES
from tests.jobs.reference import expected
from tests.support.expect import assert_steps, assert_tensors, assert_unharmed

wide = pytest.mark.wide
ACCUMULATED = [2, 2, 1, 2]


def case(layout, ranks=2, data_ranks=2, clip="norm", marks=(), **options):
    name = "-".join([layout, clip, *(key for key, value in options.items() if value)])
    return pytest.param(layout, options, ranks, data_ranks, clip, id=name, marks=marks)


@pytest.mark.parametrize(
    ("layout", "options", "ranks", "data_ranks", "clip"),
    [
        case("ddp"),
        case("ddp", clip="norm_by_hand", gradient_as_bucket_view=True),
        case("zero_optimizer"),
        case("by_hand"),
        case("by_hand", clip="norm_by_hand"),
        case("by_hand", clip="norm_by_hand", flat=True),
        case("by_hand", clip="none"),
        case("fsdp1"),
        case("fsdp1", clip="none"),
        case("fsdp1", use_orig_params=True),
        case("fsdp1", 4, 4, hybrid=True, marks=wide),
        case("fsdp2"),
        case("fsdp2", clip="norm_by_hand"),
        case("fsdp2_from_meta"),
        case("hsdp", 4, 4),
        case("tensor_parallel", 2, 1, "norm_by_hand"),
        case("tensor_parallel", 2, 1, "norm_by_hand", sequence=True),
        case("fsdp2_and_tensor_parallel", 4, 2, "norm_by_hand", marks=wide),
        case("fsdp2_and_tensor_parallel", 4, 2, "norm_by_hand", sequence=True, marks=wide),
        case("expert_parallel", clip="norm_by_hand"),
    ],
)
def test_layout_gives_the_single_process_values(lab, layout, options, ranks, data_ranks, clip):
    model = {"experts": layout == "expert_parallel", "micro_batches": ACCUMULATED}
    job = {"layout": layout, "layout_options": options, "clip": clip, **model}
    probed = lab.probed("gpt.train", ranks, **job)
    reference = expected(data_ranks, clip=clip.removesuffix("_by_hand"), **model)

    assert min(row["grad_norm"] for row in reference["steps"]) > 1, "the clipper must have work to do"
    assert_steps(probed, reference)
    assert_tensors(probed.tensors(), reference["tensors"])
    if clip == "norm":
        assert probed.column("reported_grad_norm") == pytest.approx(probed.results[0]["norms"], rel=1e-6)
        assert probed.column("clipped") == [True] * 4
    assert (probed.notes, probed.alerts) == ([], [])
    assert_unharmed(probed, lab.bare("gpt.train", ranks, **job))


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"tied": True}),
        (2, {"schedule": "ScheduleGPipe", "clip": False}),
        (2, {"renumber": True}),
        pytest.param(
            2, {"schedule": "ScheduleInterleaved1F1B", "stages_per_rank": 2, "tied": True}, marks=wide
        ),
        pytest.param(2, {"schedule": "ScheduleInterleavedZeroBubble", "stages_per_rank": 2}, marks=wide),
        pytest.param(4, {"tied": True}, marks=wide),
    ],
    ids=str,
)
def test_pipeline_gives_the_single_process_values(lab, ranks, options):
    probed = lab.probed("pipeline.train", ranks, **options)
    clip = "norm" if options.get("clip", True) else "none"
    reference = expected(
        ranks // 2, [MICRO_BATCHES] * 4, clip, divide_loss=False, tied=options.get("tied", False)
    )
    tensors = reference["tensors"]
    if options.get("renumber"):
        tensors = {(step, signal, _renumbered(name)): row for (step, signal, name), row in tensors.items()}

    assert_steps(probed, reference)
    assert_tensors(probed.tensors(), tensors)
    assert probed.notes == []
    assert_unharmed(probed, lab.bare("pipeline.train", ranks, **options))


def _renumbered(name):
    if block := re.fullmatch(r"layers\.(\d)(.*)", name):
        return f"stage{int(block[1]) // 2}/layers.{int(block[1]) % 2}{block[2]}"
    return f"stage{0 if name.startswith('embed') else 1}/{name}"


def test_unknown_layout_leaves_global_values_empty_and_says_so(lab):
    job = {"layout": "expert_parallel", "layout_options": {"plain": True}, "clip": "none", "experts": True}
    probed = lab.probed("gpt.train", 2, **job)
    rows = probed.tensors()

    assert probed.column("grad_norm") == [None] * 4
    assert rows[1, "param", "layers.0.mlp.up"]["norm"] is None
    assert rows[1, "grad", "layers.0.mlp.up"]["count"] is None
    assert rows[1, "param", "layers.0.attn.q.weight"]["count"] == 256
    assert any("attach(model, shards=" in note for note in probed.notes)


def test_attach_declares_a_layout(lab):
    options = {"plain": True, "declare": True}
    probed = lab.probed(
        "gpt.train", 2, layout="expert_parallel", layout_options=options, clip="norm_by_hand", experts=True
    )
    reference = expected(2, experts=True)

    assert_steps(probed, reference)
    assert_tensors(probed.tensors(), reference["tensors"])
    assert probed.notes == []


@pytest.mark.parametrize(
    ("layout", "options"),
    [("ddp", {}), ("by_hand", {}), ("fsdp2", {}), ("fsdp1", {}), ("fsdp1", {"use_orig_params": True})],
    ids=str,
)
def test_grad_local_is_each_ranks_own_gradient(lab, layout, options):
    job = {"layout": layout, "layout_options": options, "micro_batches": ACCUMULATED}
    probed = lab.probed("gpt.train", 2, {"SIGNALS": "all"}, **job)

    assert_tensors(probed.tensors("grad_local"), expected(2, ACCUMULATED)["grad_local"])
    assert_unharmed(probed, lab.bare("gpt.train", 2, **job))


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_grad_local_is_absent_once_mixed_with_other_ranks(lab, layout):
    probed = lab.probed(
        "gpt.train", 2, {"SIGNALS": "all"}, layout=layout, micro_batches=ACCUMULATED, no_sync=False
    )
    reference = expected(2, ACCUMULATED)

    assert_tensors(
        probed.tensors("grad_local"),
        {key: row for key, row in reference["grad_local"].items() if key[0] == 3},
    )
    assert_steps(probed, reference)


def test_hand_written_reduction_and_clamp_is_unknown_rather_than_wrong(lab):
    probed = lab.probed("gpt.train", 2, layout="by_hand", clip="value_by_hand", spike_at=2)

    assert probed.column("grad_norm")[1] is None
    assert any("no one factor" in note for note in probed.notes)
