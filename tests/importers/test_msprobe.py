"""On files that mindstudio-probe itself writes, against what plain torch says of the same tensors."""

import importlib.util
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.support.processes import execute, torchrun
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.importers import msprobe
from trainvitals_daemon.page.report import content
from trainvitals_daemon.source import open_source

pytestmark = [
    pytest.mark.wide,
    pytest.mark.skipif(not importlib.util.find_spec("msprobe"), reason="mindstudio-probe is not installed"),
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitor")
    execute(*torchrun(2), Path(__file__).with_name("msprobe_job.py"), cwd=folder)
    return folder


@pytest.fixture
def copied(written, tmp_path):
    return sorted(shutil.copytree(written / "msprobe", tmp_path / "msprobe").iterdir(), key=msprobe._rank_of)


@pytest.mark.parametrize("bytes_at_once", [1, 1 << 20])
def test_replicas_count_once_and_batches_are_pooled(written, monkeypatch, bytes_at_once):
    import torch

    monkeypatch.setattr(msprobe, "_BYTES_AT_ONCE", bytes_at_once)
    seen, log = [torch.load(written / f"{rank}.pt") for rank in (0, 1)], open_source(written / "msprobe")
    tensors, steps = log.frame("tensors"), log.frame("steps")
    for step in (1, 25, 26, 39):
        facts = seen[0][step - 1]
        for signal, name, tensor in (
            ("grad", "layers.1.weight", facts["grad"]["layers.1.weight"]),
            ("param", "layers.0.weight", facts["param"]),
            ("exp_avg", "layers.0.weight", facts["exp_avg"]),
            ("activation", "layers.2", torch.cat([rank[step - 1]["output"] for rank in seen])),
        ):
            (row,) = (
                tensors.filter(step=step, signal=signal, name=name)
                .select("count", "norm", "mean", "min")
                .rows()
            )
            expected = [tensor.numel(), *map(float, (tensor.norm(), tensor.mean(), tensor.min()))]
            assert row == pytest.approx(expected, rel=1e-4, abs=1e-7)
        norm = torch.cat([it.flatten() for it in facts["grad"].values()]).norm().item()
        assert steps.filter(step=step).select("grad_norm", "partial_grad_norm").row(0) == (
            None,
            pytest.approx(norm),
        )


def test_the_spike_is_replayed_and_drawn(written, cells):
    log = open_source(written / "msprobe")
    ((kind, step, shares),) = cells(log, "kind", "step", "shares", table="alerts")
    assert (kind, step, sorted(shares)) == ("grad_spike", 30, ["layers.0", "layers.1", "layers.2"])
    assert {"gradients", "activations"} <= {sheet["name"] for sheet in content([log])["runs"][0]["sheets"]}


def test_what_lacks_a_rank_is_partial(copied):
    one = open_source(copied[0])
    assert (len(one.frame("tensors")), one.frame("partial_tensors")["step"].max()) == (0, 40)
    cut = copied[1] / "grad_reduced_25-49.csv"
    cut.write_bytes(b"".join(cut.read_bytes().splitlines(keepends=True)[:-1]) + b"0,layers.2.bias,39,0.4")
    assert set(open_source(copied[0].parent).frame("partial_tensors")["step"]) == {40}


def test_an_input_without_a_gradient_is_no_row(copied):
    for folder in copied:
        path = folder / "actv_grad_0-24.csv"
        blanks = ["nan"] * (path.read_text().splitlines()[0].count(",") - 3)
        with path.open("a") as file:
            file.write(",".join(["0", "embed.input", "24", "0", *blanks]) + "\n")
    log = open_source(copied[0].parent)
    assert "embed" not in log.frame("tensors")["name"]


def test_two_launches_and_single_files_are_explained(copied):
    with pytest.raises(UserError, match="give the folder"):
        open_source(copied[0] / "actv_0-24.csv")
    shutil.copytree(copied[0], copied[0].with_name("later-rank0-1"))
    with pytest.raises(UserError, match="both of rank 0"):
        open_source(copied[0].parent)


def test_activations_that_grow_are_replayed_and_a_nan_empties_its_row(copied, cells):
    for folder in copied:
        rows = pd.read_csv(path := folder / "actv_25-49.csv")
        rows.loc[(rows["step"] >= 35) & (rows["name"] == "layers.1.output"), "norm"] *= 1000
        rows.loc[(rows["step"] == 26) & (rows["name"] == "layers.0.output"), ["norm", "nans"]] = (
            float("nan"),
            2,
        )
        rows.to_csv(path, index=False, na_rep="nan")
        # It has the same columns, and this job does not make msprobe write it.
        shutil.copy(folder / "grad_reduced_0-24.csv", folder / "grad_unreduced_0-24.csv")
    log = open_source(copied[0].parent)
    alerts = cells(log, "kind", "symptoms", table="alerts")
    assert "activation_growth" in {kind for first, later in alerts for kind in (first, *later)}
    spoilt = log.frame("tensors", ("activation",)).filter(step=27, name="layers.0")
    assert spoilt.select("nonfinite", "norm", "mean").rows() == [(8, None, None)]
    assert log.frame("grad_local").filter(step=1, name="layers.0.bias")["rank"].to_list() == [0, 1]
