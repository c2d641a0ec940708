"""The module-diag and expert-freq layouts. tests/reading has their round trips."""

import json

import pytest

from trainvitals_daemon.source import open_source


def test_module_diag_fills_the_layer_tables(samples, cells):
    log = open_source(samples / "module-diag.csv")
    residual = log.frame("tensors", ("residual",)).filter(step=20)
    assert residual.select("name", "layer", "token_norm", "var", "count").rows() == [
        ("H/L00/attn", "H/L00", 4.5, 0.75, None),
        ("H/L01/attn", "H/L01", 9, None, None),
    ]
    assert cells(log, "token_norm", "norm_ratio", "var", table="stacks") == [(5, 1.5, None), (6.75, 2, None)]
    assert cells(log, "cycle", "effective_rank", table="collapse") == [(None, 30.5), (None, 28.25)]
    assert not any("/" in name for name in log.frame("steps").columns)


@pytest.mark.parametrize(("rank", "kinds"), [(30, []), (1.01, ["representation_collapse"])])
def test_an_imported_rank_alerts_and_a_cosine_never_does(read, cells, rank, kinds):
    rows = "".join(f"{step},{rank},1.0\n" for step in range(20))
    log = read(f"step,H/L00/attn/cH00/eff_rank,H/L00/attn/cH00/mean_cos\n{rows}")
    assert cells(log, "kind", table="alerts") == kinds


def test_expert_freq_pools_its_cycles(samples, cells):
    rows = cells(open_source(samples / "expert-freq.jsonl"), "cycle", "counts", "dead", table="experts")
    assert rows[3:] == [(None, [55, 25], 0), (0, [40, 0], 1), (1, [15, 25], 0)]


def frequencies(steps, counts):
    entries = ({"step": step, "n_experts": 4, "layers": {"H/L02": {"cH00": counts(step)}}} for step in steps)
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def test_a_collapse_of_experts_is_replayed(read, cells):
    log = read(frequencies(range(40), lambda step: [25] * 4 if step < 20 else [100, 0, 0, 0]))
    assert cells(log, "kind", "step", "name", table="alerts") == [("expert_collapse", 20, "H/L02")]
    assert [len(log.between(*span).rows("alerts")) for span in ((0, 19), (30, 35))] == [0, 1]


def test_a_restart_hides_the_counts_that_it_made_again(read, cells):
    log = read(frequencies([1, 2, 3, 2, 3], lambda _: [1] * 4))
    assert cells(log, "attempt", "step", table="experts") == [(1, 1), (2, 2), (2, 3)]


@pytest.mark.parametrize("counts", [[1, -1, 1, 1], [1] * 5, ["x"] * 4, None])
def test_bad_counts_name_their_line(refusal, counts):
    assert "line 2" in refusal(frequencies([1, 2], lambda step: counts if step == 2 else [1] * 4))


def test_column_names_as_a_person_would_type_them(read, cells):
    assert cells(read("Step,H/L00/Attn/Act Norm\n1,4\n"), "name", "token_norm", table="tensors") == [
        ("H/L00/attn", 4)
    ]
