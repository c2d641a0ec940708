"""The residual stream, routers and attention, found unaided in other people's models."""

import numpy as np
import pytest

from tests.jobs.model import BATCH, LENGTH
from tests.support import inside
from tests.support.expect import assert_row, assert_unharmed
from tests.support.inside import assert_rows, keyed

ALL = {"SIGNALS": "all"}


@pytest.mark.parametrize(
    ("kind", "block", "attention", "reader", "feed_forward"),
    [
        ("llama", "layers.1", "self_attn", "post_attention_layernorm", "mlp"),
        ("gemma2", "layers.1", "self_attn", "pre_feedforward_layernorm", "mlp"),
        ("olmo2", "layers.1", "self_attn", "mlp", "mlp"),
        ("gpt2", "h.1", "attn", "ln_2", "mlp"),
        ("opt", "decoder.layers.1", "self_attn", "final_layer_norm", "fc2"),
        ("bert", "encoder.layer.1", "attention", "intermediate", "output"),
        # Attention and feed-forward run side by side.
        ("gpt_neox", "layers.1", "attention", None, "mlp"),
        ("cohere", "layers.1", "self_attn", None, "mlp"),
    ],
)
def test_residual_stream_of_published_models(lab, kind, block, attention, reader, feed_forward):
    inputs = [f"{block}.{reader}"] if reader else []
    job = lab.probed("architectures.published", settings=ALL, kind=kind, inputs_of=inputs, outputs_of=[block])
    seen, rows = job.results[0]["seen"], job.tensors()

    streams = {feed_forward: seen[block]} | ({attention: seen[inputs[0]]} if reader else {})
    assert {key[2] for key in rows if key[1] == "residual" and block in key[2]} == {
        f"{block}.{it}" for it in streams
    }
    for part, calls in streams.items():
        assert_row(rows[1, "residual", f"{block}.{part}"], inside.figures(calls[0][:1], True), 1e-4)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v3", "gpt_oss"])
def test_experts_of_published_models_count_once_under_checkpointing(lab, kind):
    names = [f"layers.{index}.mlp" for index in range(2)]
    routers = [f"{name}.{'router' if kind == 'gpt_oss' else 'gate'}" for name in names]
    options = {"kind": kind, "outputs_of": routers, "checkpointing": True}
    job = lab.probed("architectures.published", settings=ALL, **options)

    expected = {}
    for name, router in zip(names, routers, strict=True):
        logits, _, chosen = job.results[0]["seen"][router][0]
        counts = np.bincount(chosen.astype(int).ravel(), minlength=6)
        assert counts.sum() == BATCH * LENGTH * 2
        entropy = inside.entropy(inside.softmax(logits)).mean()
        expected[1, name] = {"counts": counts.tolist(), "router_entropy": entropy, "part": "moe"}
    assert_rows(keyed(job.run, "experts", "name"), expected)
    assert_unharmed(job, lab.bare("architectures.published", **options))


@pytest.mark.wide
@pytest.mark.parametrize(("kind", "name"), [("llama4_text", "feed_forward"), ("jetmoe", "mlp")])
def test_routers_that_return_only_weights_or_counts(lab, kind, name):
    name = f"layers.1.{name}"
    job = lab.probed("architectures.published", settings=ALL, kind=kind, outputs_of=[f"{name}.router"])

    logits = job.results[0]["seen"][f"{name}.router"][0][-1]
    row = keyed(job.run, "experts", "name")[1, name]
    assert row["counts"] == np.bincount(logits.argsort(-1)[:, -2:].ravel(), minlength=6).tolist()
    assert row["router_entropy"] == pytest.approx(inside.entropy(inside.softmax(logits)).mean(), rel=1e-4)


def test_attention_is_the_same_fused_or_eager(lab):
    fused, eager = (
        lab.probed(
            "architectures.published",
            settings=ALL,
            kind="llama",
            attention=attention,
            outputs_of=["layers.0.self_attn"],
        )
        for attention in ("sdpa", "eager")
    )
    rows = keyed(eager.run, "attention", "name")
    weights = eager.results[0]["seen"]["layers.0.self_attn"][0][1]
    assert rows[1, "layers.0.self_attn"]["entropy"] == pytest.approx(inside.entropy(weights).mean(), rel=1e-4)
    figures = {key: {name: row[name] for name in ("max_logit", "entropy")} for key, row in rows.items()}
    assert_rows(keyed(fused.run, "attention", "name"), figures)


def test_logit_that_the_model_shifts_to_zero_is_unknown(lab):
    rows = lab.probed("architectures.published", settings=ALL, kind="gpt_oss").run.rows("attention")
    assert [(row["max_logit"], row["entropy"] > 0) for row in rows] == [(None, True)] * 2


@pytest.mark.parametrize("norm_first", [True, False])
def test_torchs_own_layers(lab, norm_first):
    job = lab.probed("architectures.encoder", settings=ALL, norm_first=norm_first)
    result = job.results[0]

    assert_row(
        job.tensors()[1, "residual", "layers.0.self_attn"], inside.figures([result["stream"]], True), 1e-4
    )
    entropy = keyed(job.run, "attention", "name")[1, "layers.0.self_attn"]["entropy"]
    assert entropy == pytest.approx(inside.entropy(result["weights"]).mean(), rel=1e-4)
    assert_unharmed(job, lab.bare("architectures.encoder", norm_first=norm_first))


@pytest.mark.parametrize("style", ["functional post-norm", "in place"])
def test_one_looped_block(lab, style):
    job = lab.probed("architectures.styled", settings=ALL, style=style)
    for cycle, stream in enumerate(job.results[0]["streams"]):
        assert_row(job.tensors()[1, "residual", "block.attn", cycle], inside.figures([stream], True), 1e-4)
    assert {(row["stack"], row["cycles"]) for row in job.run.rows("cycles")} == {("block", 3)}


def test_branch_that_a_block_returns_beside_the_stream_is_not_taken_for_it(lab):
    job = lab.probed("architectures.unsummed", settings=ALL)
    rows = {key[2]: row for key, row in job.tensors().items() if key[1] == "residual"}

    assert not any(name.endswith("mlp") for name in rows)
    assert any("two streams" in note for note in job.notes)
    for row, stream in zip(rows.values(), job.results[0]["streams"], strict=True):
        assert_row(row, inside.figures([stream], True), 1e-4)


def test_stream_that_no_module_sees_is_not_guessed(lab):
    job = lab.probed("architectures.styled", settings=ALL, style="functional pre-norm")
    assert {key[2] for key in job.tensors() if key[1] == "residual"} == {"block.mlp"}
    assert any("trainvitals.tap" in note for note in job.notes)


@pytest.mark.parametrize(
    "style", ["listed", "collapsed", "flags", "probabilities", "told", "chunked", "asked again"]
)
def test_hand_written_routers(lab, style):
    job = lab.probed("architectures.routed", settings=ALL, style=style)
    rows = keyed(job.run, "experts", "name", "cycle")

    name = "block.own" if style == "told" else "block.mlp"
    assert set(rows) == {(1, name, cycle) for cycle in (None, 0, 1, 2)}
    for cycle, (counts, scores) in enumerate(job.results[0]["choices"]):
        shares = inside.softmax(scores) if style in ("listed", "collapsed") else scores
        entropy = (
            None if style in ("flags", "told") else pytest.approx(inside.entropy(shares).mean(), rel=1e-4)
        )
        assert (rows[1, name, cycle]["counts"], rows[1, name, cycle]["router_entropy"]) == (counts, entropy)
    assert not any("is not visible" in note for note in job.notes)


@pytest.mark.parametrize("style", ["masked", "masked or skipped"])
def test_experts_that_get_every_token_and_are_masked_afterwards_have_no_counts(lab, style):
    job = lab.probed("architectures.routed", settings=ALL, style=style)
    assert {row["counts"] for row in job.run.rows("experts")} == {None}
    assert any("trainvitals.experts" in note for note in job.notes)


def test_samples_are_marked_and_close(lab):
    job = lab.probed("architectures.large", settings=ALL)
    result, update = job.results[0], job.tensors()[1, "update", "0.table"]

    exact = inside.figures([result["change"]])
    assert 0.01 < update["sampled_fraction"] < 0.7
    assert [update[name] for name in ("count", "zeros", "nonfinite", "min", "max")] == [None] * 5
    for name in ("norm", "rms", "var", "abs_mean"):
        assert update[name] == pytest.approx(exact[name], rel=0.01)
    (attention,) = job.run.rows("attention")
    assert 0 < attention["sampled_fraction"] < 0.5
    assert 0.6 * result["max_logit"] < attention["max_logit"] <= result["max_logit"] * 1.0001
    assert attention["entropy"] == pytest.approx(result["entropy"], rel=0.03)
    spectrum = keyed(job.run, "spectrum", "name")[1, "0.table"]
    assert spectrum["spectral_norm"] == pytest.approx(result["values"][0], rel=1e-3)


@pytest.mark.parametrize("rank", [1, 3])
def test_collapse_is_seen_beside_a_large_common_offset(lab, rank):
    job = lab.probed("architectures.large", settings=ALL, rank=rank)
    row, tokens = keyed(job.run, "collapse", "name")[1, "0.mlp"], job.results[0]["output"].reshape(-1, 64)

    # 1,920 tokens: 29 is the largest stride that is coprime with that and leaves 64, centred from 46 on.
    expected = inside.collapse(tokens[46::29][:64])
    assert row["rows"] == 64
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=5e-3)
    assert rank - 1 < row["effective_rank"] < rank + 0.1
