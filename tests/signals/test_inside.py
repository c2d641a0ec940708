"""Every signal at once on a recurrent model with experts, against what the job wrote down itself."""

from collections import defaultdict
from fnmatch import fnmatchcase

import numpy as np
import pytest

from tests.jobs.recurrent import EXPERTS, TOKENS, TOP_K
from tests.support import inside
from tests.support.expect import assert_row, assert_unharmed
from tests.support.inside import assert_rows, keyed

SETTINGS = {
    "SIGNALS": "all",
    "SOFTPLUS": "*.lambdas",
    "SIGMOID": "H_level.beta",
    "GROUPS": "*.lambdas, *.gate.*",
    "HISTOGRAMS": "adam_update:-1:1, adam_ratio:-4:4:8, grad:-0.01:0.02:6, residual:-2:2:10",
}
JOBS = {
    "one rank": (1, {}),
    "accumulated and scaled": (1, {"parts": 2, "checkpointing": "reentrant", "scaled": True}),
    "ranks with different cycles": (
        2,
        {"layout": "ddp", "cycles": (2, 3), "parts": 2, "checkpointing": "yes"},
    ),
    "sharded": (2, {"layout": "fsdp2"}),
    "on a device": (1, {"on_device": True}),
}


@pytest.fixture(scope="module", params=JOBS)
def job(request, lab):
    ranks, options = JOBS[request.param]
    outcome = lab.probed("recurrent.train", ranks, SETTINGS, **options)
    outcome.options = options
    return outcome


def place(name):
    stack, depth, part = name.rsplit(".", 2)
    return stack, int(depth), "moe" if (stack, part) == ("H_level.layers", "mlp") else part


def sizes(job):
    """By step, name and cycle: the residual stream's token norm and variance."""
    rows = {key: inside.figures(it, True) for key, it in inside.pooled(job.results, "residual").items()}
    return {key: np.array([row["token_norm"], row["var"]]) for key, row in rows.items()}


def by_depth(job):
    layers = defaultdict(dict)
    for (step, name, cycle), size in sizes(job).items():
        stack, depth, part = place(name)
        layers[step, stack, part, cycle][depth] = size
    return {key: np.array([found[depth] for depth in sorted(found)]) for key, found in layers.items()}


def test_training_is_unharmed(job, lab):
    assert_unharmed(job, lab.bare("recurrent.train", len(job.results), **job.options))
    assert not job.results[0]["counts"].get("host reads")


@pytest.mark.parametrize(("signal", "kind"), [("residual", "residual"), ("activation_input", "input")])
def test_each_cycle_is_pooled_over_the_ranks_that_ran_it(job, signal, kind):
    rows = {
        (step, name, *(cycle or [None])): row
        for (step, each, name, *cycle), row in job.tensors().items()
        if each == signal
    }
    expected = inside.pooled(job.results, kind)
    assert set(expected) == {key for key in rows if kind == "residual" or not rows[key]["part"]}
    for key, arrays in expected.items():
        assert_row(rows[key], inside.figures(arrays, by_token=True), 1e-4, key)
        if kind == "residual":
            assert (rows[key]["stack"], rows[key]["part"]) == place(key[1])[::2]


def test_layer_means_and_depth_ratios(job):
    names = ("layers", "token_norm", "var", "norm_ratio", "var_ratio")
    expected = {
        key: dict(zip(names, (len(it), *it.mean(0), *(it[-1] / it[0])), strict=True))
        for key, it in by_depth(job).items()
    }
    assert_rows(keyed(job.run, "stacks", "stack", "part", "cycle"), expected)


def test_cycle_ratios(job):
    cycles = defaultdict(list)
    for (step, name, cycle), size in sizes(job).items():
        cycles[step, *place(name)[::2], name] += [] if cycle is None else [size]
    for (*key, cycle), layers in by_depth(job).items():
        cycles[*key, None] += [] if cycle is None else [layers.mean(0)]
    names = ("cycles", "norm_ratio", "var_ratio", "norm_spread", "var_spread")
    expected = {
        key: dict(zip(names, (len(it), *(it[-1] / it[0]), *(np.max(it, 0) / np.min(it, 0))), strict=True))
        for key, it in cycles.items()
    }
    assert_rows(keyed(job.run, "cycles", "stack", "part", "name"), expected)


def test_gradients_and_updates_by_block_part_and_glob(job):
    members = defaultdict(list)
    for (step, name), facts in inside.parameters(job.results).items():
        groups = [(glob, None) for glob in ("*.lambdas", "*.gate.*") if fnmatchcase(name, glob)]
        if ".layers." in name:
            block, owner = ".".join(name.split(".")[:3]), ".".join(name.split(".")[:4])
            groups += [(block, None)] + [(block, place(owner)[2])] * ("norm" not in name)
        for group in groups:
            members[step, *group].append(facts)
    expected = {}
    for key, group in members.items():
        gradient, weight = (inside.figures([it[which] for it in group]) for which in ("grad", "after"))
        change = inside.figures([it["after"] - it["before"] for it in group])
        expected[key] = {f"grad_{name}": gradient[name] for name in ("norm", "rms", "abs_mean")}
        expected[key] |= {"elements": gradient["count"], "update_ratio": change["norm"] / weight["norm"]}
    assert_rows(keyed(job.run, "groups", "name", "part"), expected)


def test_expert_loads(job):
    logits, expected = inside.pooled(job.results, "router"), {}
    for key, chosen in inside.pooled(job.results, "chosen").items():
        counts = np.bincount(np.concatenate(chosen).astype(int).ravel(), minlength=EXPERTS)
        expected[key] = {
            "counts": counts.tolist(),
            "load_entropy": inside.entropy(counts / counts.sum()) / np.log(EXPERTS),
            "max_over_mean": counts.max() / counts.mean(),
            "dead": (counts == 0).sum(),
            "router_entropy": inside.entropy(inside.softmax(np.concatenate(logits[key]))).mean(),
        }
    rows = keyed(job.run, "experts", "name", "cycle")
    assert_rows(rows, expected)
    assert {sum(row["counts"]) for key, row in rows.items() if key[2] in (0, 1)} == {TOKENS * TOP_K}


def test_collapse_of_each_ranks_first_micro_batch(job):
    firsts = [
        {"steps": {step: {"forwards": it["forwards"][:1]} for step, it in result["steps"].items()}}
        for result in job.results
    ]
    expected = {}
    for key, streams in inside.pooled(firsts, "residual").items():
        samples = list(map(inside.collapse, streams))
        expected[key] = {name: np.mean([sample[name] for sample in samples]) for name in samples[0]}
    # Twelve tokens can repeat, and then a singular value is 0 but for rounding.
    assert_rows(keyed(job.run, "collapse", "name", "cycle"), expected, 1e-3)


def test_scalars(job):
    expected = {}
    for (step, name), facts in inside.parameters(job.results).items():
        values = facts["after"]
        shown = {"H_level.beta": ("sigmoid", list(1 / (1 + np.exp(-values)))), "L_level.beta": (None, None)}
        if name.endswith(("lambdas", "beta")):
            transform, transformed = shown.get(name, ("softplus", list(np.log1p(np.exp(values)))))
            expected[step, name] = {
                "values": list(values),
                "transform": transform,
                "transformed": transformed,
            }
    rows = keyed(job.run, "scalars", "name")
    assert set(rows) == set(expected)
    for key, row in expected.items():
        for column, value in row.items():
            assert rows[key][column] == (pytest.approx(value, 1e-9) if isinstance(value, list) else value)


def test_update_and_its_ratio(job):
    rows = job.tensors()
    for (step, name), facts in inside.parameters(job.results).items():
        change = inside.figures([facts["after"] - facts["before"]])
        ratio = change["norm"] / np.linalg.norm(facts["after"])
        assert_row(
            rows[step, "update", name], change | {"weight_ratio": ratio, "sampled_fraction": 1}, 1e-4, name
        )


def test_direction(job):
    expected = {}
    for key, facts in inside.parameters(job.results).items():
        if "old_exp_avg" in facts:
            product = facts["grad"] * facts["old_exp_avg"]
            expected[key] = {"agreeing": (product > 0).mean(), "opposing": (product < 0).mean()}
    assert_rows(keyed(job.run, "direction", "name"), expected, 1e-9)


@np.errstate(invalid="ignore")
def test_histograms(job):
    expected = {}
    for (step, name), facts in inside.parameters(job.results).items():
        first, root = facts["exp_avg"], np.sqrt(facts["exp_avg_sq"])
        expected[step, "adam_update", name, None] = first / (root + 1e-2), (-1, 1, 30)
        expected[step, "adam_ratio", name, None] = first / root, (-4, 4, 8)
        expected[step, "grad", name, None] = facts["grad"], (-0.01, 0.02, 6)
    for (step, *key), arrays in inside.pooled(job.results, "residual").items():
        expected[step, "residual", *key] = np.concatenate(arrays), (-2, 2, 10)
    rows = keyed(job.run, "histograms", "signal", "name", "cycle")
    assert set(rows) == set(expected)
    for key, (values, bins) in expected.items():
        row = rows[key]
        assert [row["below"], *row["counts"], row["above"]] == inside.histogram(values, *bins), key
        assert (row["low"], row["high"], row["nonfinite"]) == (*bins[:2], (~np.isfinite(values)).sum())


def test_attention_fused_or_not(job):
    expected = {
        key: {
            "max_logit": np.concatenate(logits).max(),
            "entropy": inside.entropy(inside.softmax(np.concatenate(logits))).mean(),
            "sampled_fraction": 1,
        }
        for key, logits in inside.pooled(job.results, "logits").items()
    }
    assert_rows(keyed(job.run, "attention", "name", "cycle"), expected)


def test_spectrum_where_a_rank_has_the_whole_matrix(job):
    if job.options.get("layout") == "fsdp2":
        assert job.run.rows("spectrum") == []
        assert any("`spectrum` leaves out sharded" in note for note in job.notes)
        return
    expected = {}
    for key, facts in inside.parameters(job.results).items():
        if facts["after"].ndim == 2:
            values = np.linalg.svd(facts["after"], compute_uv=False)
            expected[key] = {"spectral_norm": values[0], "stable_rank": (values**2).sum() / values[0] ** 2}
    assert_rows(keyed(job.run, "spectrum", "name"), expected)
