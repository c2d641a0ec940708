import io
import json
import math

import openpyxl
import pandas as pd
import pyarrow.parquet
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.processes import trainvitals
from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon import open_run
from trainvitals_daemon.reports import export, layouts
from trainvitals_daemon.reports.events import as_tensorboard


def written(write, folder, table="steps"):
    return io.BytesIO(b"".join(write(open_run(folder), table)))


@pytest.mark.parametrize("table", TABLES)
def test_parquet_as_arrow_reads_it(looping, stored, table):
    rows, expected = (
        pyarrow.parquet.read_table(written(export.as_parquet, looping, table)),
        stored(looping, table) if list(looping.glob(f"nodes/*/{table}")) else pd.DataFrame(),
    )
    assert rows.column_names[: len(TABLES[table])] == list(TABLES[table])
    assert len(rows) == len(expected) or table == "alerts"
    for name in (name for name in expected if name in TABLES[table] and TABLES[table][name].kind == "float"):
        assert rows[name].to_pandas().sum() == pytest.approx(expected[name].sum())


def test_a_workbook_keeps_text_as_text_and_goes_on_in_a_new_sheet(tmp_path, append, monkeypatch):
    monkeypatch.setattr(export, "SHEET_ROWS", 3)
    rows = [("=1+1", 0.5), ("http://localhost/", math.nan), ("<r>&</r>", None)]
    append(tmp_path, groups=[{"step": 1, "name": name, "grad_norm": norm} for name, norm in rows])
    book = openpyxl.load_workbook(written(export.as_xlsx, tmp_path, "groups"))
    cells = [(row[2], row[6].value) for sheet in book for row in sheet.iter_rows(min_row=2)]
    assert book.sheetnames == ["groups", "groups 2"]
    assert [(name.value.strip(), name.data_type, norm) for name, norm in cells] == [
        ("=1+1", "s", 0.5),
        ("http://localhost/", "s", "NaN"),
        ("<r>&</r>", "s", None),
    ]


def test_tensorboard_reads_scalars_histograms_and_incidents(looping, spiky, stored, tmp_path):
    trainvitals("export", looping, "--format", "tensorboard", "-o", tmp_path / "board")
    for folder, table in ((looping, "tensors"), (looping, "histograms"), (spiky, "alerts")):
        (tmp_path / f"board/events.out.tfevents.1.{table}").write_bytes(
            written(as_tensorboard, folder, table).read()
        )
    events = EventAccumulator(str(tmp_path / "board"), {"histograms": 0}, purge_orphaned_data=False).Reload()

    assert [it.value for it in events.Scalars("loss")] == pytest.approx(
        stored(looping, "steps")["loss"].tolist()
    )
    assert [it.step for it in events.Scalars("val_loss")] == [20, 40]
    norms = stored(looping, "tensors").query("signal == 'grad' and name == 'head.bias'")["norm"]
    assert [it.value for it in events.Scalars("grad/head.bias/norm")] == pytest.approx(norms.tolist())
    counts = stored(looping, "histograms").query("signal == 'grad' and name == 'head.weight'")["counts"]
    assert [
        it.histogram_value.bucket for it in events.Histograms("histograms/grad/head.weight")
    ] == counts.tolist()
    assert b"grad_spike at step 3210" in events.Tensors("alerts/grad_spike")[0].tensor_proto.string_val[0]


def test_module_diag_columns(looping, stored, monkeypatch):
    monkeypatch.setattr(layouts, "_STEPS_AT_ONCE", 7)
    wide = pd.read_csv(written(layouts.as_module_diag, looping)).set_index("step")
    tensors = stored(looping, "tensors").query("step == 40").fillna({"cycle": -1})
    stream = tensors.query("signal == 'residual'").set_index(["name", "cycle"])
    gradients = tensors.query("signal == 'grad' and layer == 'H_level.layers.1' and part == 'moe'")["norm"]
    collapse = stored(looping, "collapse").query(
        "step == 40 and name == 'L_level.layers.0.attn' and cycle == 2"
    )
    expected = {
        "H/L00/attn/act_norm": stream["token_norm"]["H_level.layers.0.attn", -1],
        "L/L01/mlp/cL03/act_var": stream["var"]["L_level.layers.1.mlp", 3],
        "H/L01/moe/grad_norm": math.hypot(*gradients),
        "H/attn/cH01/act_var_mean": sum(stream["var"][f"H_level.layers.{it}.attn", 1] for it in (0, 1)) / 2,
        "L/L00/attn/cL02/eff_rank": collapse["effective_rank"].item(),
        "loss": stored(looping, "steps")["loss"].iloc[-1],
    }
    assert wide.index.tolist() == list(range(1, 41))
    assert wide.loc[40, list(expected)].to_dict() == pytest.approx(expected)


def test_module_diag_imports_as_what_the_daemon_made(looping, tmp_path):
    (path := tmp_path / "diag.csv").write_bytes(written(layouts.as_module_diag, looping).read())
    for table, column in (("stacks", "norm_ratio"), ("cycles", "var_spread"), ("groups", "grad_norm")):
        ours, imported = (
            open_run(it).frame(table).drop_nulls("part")[column].sort() for it in (looping, path)
        )
        assert imported.to_list() == pytest.approx(ours.to_list())
    first, again = (pd.read_csv(it) for it in (path, written(layouts.as_module_diag, path)))
    pd.testing.assert_frame_equal(again, first, check_like=True)


def test_a_plain_model_is_stack_h_with_one_cycle_and_stages_are_numbered_on(tmp_path, append):
    place = {"step": 1, "stack": "layers", "part": "moe"}
    names = [f"stage{stage}/layers.0.mlp" for stage in (0, 1)]
    collapse = [place | {"name": name, "effective_rank": 5 + at} for at, name in enumerate(names)]
    append(
        tmp_path,
        steps=[{"step": 1}],
        collapse=collapse,
        experts=[place | {"name": "layers.3.mlp", "counts": [1, 2]}],
    )
    wide = pd.read_csv(written(layouts.as_module_diag, tmp_path))
    assert wide[["H/L00/moe/cH00/eff_rank", "H/L01/moe/cH00/eff_rank"]].to_numpy().tolist() == [[5, 6]]
    assert (
        written(layouts.as_expert_freq, tmp_path).read()
        == b'{"step":1,"n_experts":2,"layers":{"H/L03":{"cH00":[1,2]}}}\n'
    )


def test_expert_freq_and_back(looping, stored, tmp_path):
    trainvitals("export", looping, "--format", "expert-freq", "-o", path := tmp_path / "freq.jsonl")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    experts = stored(looping, "experts")
    counts = experts.query("name == 'H_level.layers.1.mlp' and cycle == 1")["counts"]
    assert [line["layers"]["H/L01"]["cH01"] for line in lines] == counts.tolist()
    assert sorted(open_run(path).frame("experts")["load_entropy"]) == pytest.approx(
        sorted(experts["load_entropy"])
    )
    assert written(layouts.as_expert_freq, path).read() == path.read_bytes()


def test_a_failed_export_leaves_the_old_file(spiky, tmp_path):
    (path := tmp_path / "mine").write_text("mine")
    done = trainvitals("export", spiky, "--format", "expert-freq", "-o", path, check=False)
    assert ("has no counts of experts" in done.stderr, path.read_text()) == (True, "mine")


def test_the_suffix_never_misnames_the_contents(spiky, tmp_path):
    trainvitals("export", spiky, "-o", packed := tmp_path / "steps.JSONL.gz")
    assert pd.read_json(packed, lines=True)["grad_norm"].max() == 77

    done = trainvitals("export", spiky, "-o", path := tmp_path / "steps.json", check=False)
    assert ("there is no .json export" in done.stderr, path.exists()) == (True, False)
    trainvitals("export", spiky, "--format", "jsonl", "-o", path)
    assert len(pd.read_json(path, lines=True)) == 5000
