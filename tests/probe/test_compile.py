"""torch.compile: the same graphs, breaks, warnings and bits, and all the figures that this allows."""

import pytest

from tests.jobs.reference import expected
from tests.support.expect import assert_steps, assert_tensors, assert_unharmed

wide = pytest.mark.wide
TAPS = {"COMPILED_TAPS": "1"}


def visible(reference, values):
    """`values` says which forward values can be read: "all", those of "blocks", or "none"."""

    def is_read(signal, name):
        if signal == "residual":
            return values != "none" and name.endswith(".mlp")
        return signal != "activation" or values == "all" or (values == "blocks" and name.count(".") == 1)

    return {key: row for key, row in reference["tensors"].items() if is_read(*key[1:])}


def without_output(probed):
    return {key: row for key, row in probed.tensors().items() if key[2] != "output"}


def case(marks=(), **job):
    return pytest.param(job, marks=marks, id="-".join(job.values()))


@pytest.mark.parametrize(
    "job",
    [
        *(case(scope=scope, backend="aot_eager") for scope in ("model", "blocks", "blocks_in_place", "loss")),
        *(case(wide, scope="model", backend="aot_eager", first=first) for first in ("copy", "warm_up")),
        *(
            case(wide, scope="model", backend="aot_eager", checkpointing=kind)
            for kind in ("plain", "selective")
        ),
        case(wide, scope="step", backend="aot_eager"),
        case(wide, scope="model", backend="eager"),
        case(wide, scope="model", backend="aot_eager", layout="ddp"),
        case(wide, scope="blocks_in_place", backend="aot_eager", layout="fsdp2"),
        case(wide, scope="model"),
        case(wide, scope="blocks"),
    ],
)
def test_compiled_job_is_unchanged_and_rightly_measured(lab, job):
    ranks = 2 if "layout" in job else 1
    probed, reference = lab.probed("compiled.train", ranks, **job), expected(ranks)
    has_edges = job["scope"].startswith("blocks")

    bare = lab.bare("compiled.train", ranks, **job)
    if job["scope"] == "step":
        # The frame that runs an optimizer's hooks, which holds no tensor work, is not compiled.
        assert probed.results[0]["state"].pop("breaks") <= bare.results[0]["state"].pop("breaks")

    assert_unharmed(probed, bare)
    assert_steps(probed, reference, columns=("loss", "grad_norm", "lr"))
    assert_tensors(without_output(probed), visible(reference, "blocks" if has_edges else "none"))
    assert ((1, "activation", "output") in probed.tensors()) == (job["scope"] == "model")
    assert probed.logs[0].count("TRAINVITALS_COMPILED_TAPS=1") == 1


@wide
@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
@pytest.mark.parametrize("scope", ["model", "blocks"])
def test_same_bits_in_bf16(lab, scope, precision):
    probed = lab.probed("compiled.train", scope=scope, precision=precision)
    reference = expected()["tensors"]

    assert_unharmed(probed, lab.bare("compiled.train", scope=scope, precision=precision))
    for block in range(4):
        key = (1, "activation_grad", f"layers.{block}")
        assert probed.tensors()[key]["norm"] == pytest.approx(reference[key]["norm"], rel=1e-2)


@pytest.mark.parametrize(
    "job",
    [
        case(scope="model", backend="aot_eager"),
        case(scope="blocks", backend="aot_eager"),
        case(wide, scope="loss", backend="aot_eager"),
        case(wide, scope="model", backend="aot_eager", checkpointing="plain"),
        case(wide, scope="blocks_in_place", backend="aot_eager", checkpointing="plain"),
        case(wide, scope="model"),
    ],
)
def test_compiled_taps_add_the_forward_values(lab, job):
    probed = lab.probed("compiled.train", settings=TAPS, **job)
    bare = lab.bare("compiled.train", **job)

    wanted = visible(expected(), "all")
    if job["scope"] == "model" and "checkpointing" in job:
        wanted = {key: row for key, row in wanted.items() if key[1] != "residual"}
    assert_tensors(probed.tensors(), wanted)
    for key in ("graphs", "breaks", "warnings"):
        assert probed.results[0]["state"][key] == bare.results[0]["state"][key]
    assert probed.notes == []


@wide
@pytest.mark.parametrize("settings", [None, TAPS], ids=["default", "taps"])
def test_public_calls_inside_a_full_graph(lab, settings):
    probed = lab.probed("compiled.train", settings=settings, backend="aot_eager", calls=True)

    assert_unharmed(probed, lab.bare("compiled.train", backend="aot_eager", calls=True))
    assert ((1, "activation", "normed") in probed.tensors()) == bool(settings)


@wide
def test_backend_that_may_not_know_our_operators_gets_none(lab):
    probed = lab.probed("compiled.train", backend="aot_eager_decomp_partition")

    assert "activation_grad" not in {key[1] for key in probed.tensors()}
    assert any("nothing to be read inside compiled regions" in note for note in probed.notes)
    assert_steps(probed, expected())


@wide
@pytest.mark.parametrize(
    ("kind", "precision", "gradients"),
    [
        ("llama", "bfloat16", 2),
        ("gpt2", "autocast", 2),
        ("gemma2", "bfloat16", 2),
        ("olmo2", "bfloat16", 2),
        ("gpt_neox", "autocast", 2),
        ("bert", "autocast", 0),
    ],
)
def test_same_bits_on_published_architectures(lab, kind, precision, gradients):
    probed = lab.probed("compiled.published", kind=kind, precision=precision)

    assert_unharmed(probed, lab.bare("compiled.published", kind=kind, precision=precision))
    assert sum(key[:2] == (2, "activation_grad") for key in probed.tensors()) == gradients
