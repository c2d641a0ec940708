"""The records themselves, against numpy and hashlib."""

import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jobs.porting import AT, VICTIM
from tests.judging.conftest import EVIDENCE
from tests.support.processes import trainvitals
from trainvitals.kernels import exact
from trainvitals.protocol import digests


def test_records_describe_the_weights(alone):
    rows = [row for row in alone.run.rows("evidence") if row["step"] == 4]
    assert {row["stage"] for row in rows} == {
        *("weight_before", "master_before", "grad_before_clip", "grad_after_clip", "master_after"),
        *("weight_after", "state/step", "state/exp_avg", "state/exp_avg_sq"),
    }
    after = {row["name"]: row for row in rows if row["stage"] == "weight_after"}
    for name, weight in alone.results[0]["weights"].items():
        row, wide = after[name], weight.astype(np.float64)
        assert row["sha256"] == hashlib.sha256(hashlib.sha256(weight.tobytes()).digest()).hexdigest()
        assert (row["shape"], row["dtype"], row["finite"]) == (list(weight.shape), "float32", True)
        assert row["values"] == wide.ravel().tolist()
        figures = (wide.sum(), np.linalg.norm(wide), wide.min(), wide.max())
        assert [row[it] for it in ("sum", "l2", "min", "max")] == pytest.approx(figures, rel=1e-9, abs=1e-12)
    for stage, expected in (
        ("grad_before_clip", alone.steps[3]["reported_grad_norm"]),
        ("grad_after_clip", 1),
    ):
        assert np.linalg.norm([row["l2"] for row in rows if row["stage"] == stage]) == pytest.approx(
            expected, 1e-5
        )


def test_it_changes_no_bit_and_adds_no_collective(lab, port):
    bare = lab.bare("porting.train", 2, layout="fsdp2")
    assert [it["state"] for it in port("fsdp2", 2).results] == [it["state"] for it in bare.results]


def test_a_flipped_bit_names_its_rank(port):
    rows = port("ddp", 4, {"EVIDENCE_STEPS": f"2-{AT}"}, fault="bit").run.rows("evidence")
    assert {row["step"] for row in rows} == {2, AT}
    unequal = [row for row in rows if not row["replicas_equal"] and row["stage"] == "weight_before"]
    assert [(it["step"], it["name"], it["differing_ranks"], it["l2"]) for it in unequal] == [
        (AT, VICTIM, [1], None)
    ]


def test_the_watchlist_chooses_stages_and_a_required_glob_must_match(port, alone, tmp_path):
    watch = '{glob = "embed.*", stages = ["weight_after"], compare = "exact"}, {glob = "decoder.*"}'
    (tmp_path / "settings.toml").write_text(f"watch = [{watch}]")
    outcome = port(settings={"CONFIG": str(tmp_path / "settings.toml")})
    rows = [row for row in outcome.run.rows("evidence") if row["name"] == "embed.weight"]
    assert {(row["stage"], row["compare"]) for row in rows} == {("weight_after", "exact")}
    assert "decoder.*" in outcome.logs[0]
    for command in (("compare", alone.run.folder), ("verify",)):
        result = trainvitals(*command, outcome.run.folder, check=False)
        assert result.returncode == 2
        assert "matches no parameter: decoder.*" in result.stderr


def test_context_parallel_pieces_join(lab):
    def identity(ranks, **options):
        (row,) = lab.probed("porting.context_parallel", ranks, EVIDENCE, **options).run.rows("inputs")
        assert row["samples"] == 8
        return row["identity"]

    assert identity(1) == identity(2) == identity(2, zigzag=True) != identity(2, change=True)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(1, 7), min_size=1, max_size=3), st.sampled_from(["float32", "bfloat16"]), st.data()
)
def test_the_digest_adds_up_over_any_cut_and_sees_any_bit(shape, dtype, data):
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(getattr(torch, dtype))
    dim = data.draw(st.integers(0, len(shape) - 1))
    owners = np.array(data.draw(st.lists(st.integers(0, 2), min_size=shape[dim], max_size=shape[dim])))
    total = 0
    for owner in range(3):
        places = [
            np.flatnonzero(owners == owner) if at == dim else np.arange(it) for at, it in enumerate(shape)
        ]
        total += exact.read(whole.index_select(dim, torch.from_numpy(places[dim])), shape, places).digest
    assert total % digests.MODULUS == exact.read(whole, shape, None).digest
    octets = whole.view(-1).view(torch.uint8)
    octets[data.draw(st.integers(0, len(octets) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert total % digests.MODULUS != exact.read(whole, shape, None).digest
