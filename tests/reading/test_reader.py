import math
import tempfile
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.processes import ROOT
from trainvitals.protocol.catalogue import ROW_KEYS, TABLES
from trainvitals_daemon import open_run
from trainvitals_daemon.archive import reader
from trainvitals_daemon.errors import UserError

WRITES = st.tuples(st.sampled_from("ab"), st.integers(1, 3), st.integers(1, 5), st.integers(0, 2))


@settings(max_examples=60)
@given(st.lists(WRITES, min_size=1, max_size=14))
def test_the_last_row_that_lacks_the_fewest_ranks_wins(append, writes):
    expected = {}
    with tempfile.TemporaryDirectory() as name:
        for loss, (node, segment, step, lacking) in enumerate(sorted(writes, key=lambda it: it[:2])):
            row = {"step": step, "loss": loss, "missing_ranks": list(range(lacking))}
            append(Path(name), node, segment=segment, steps=[row])
            if lacking <= expected.get(step, (9,))[0]:
                expected[step] = lacking, loss
        run = open_run(name)
        pairs = [(step, expected[step][1]) for step in sorted(expected)]
        assert run.frame("steps").select("step", "loss").rows() == pairs
        assert [(row["step"], row["loss"]) for row in run.rows("steps")] == pairs


def test_frames_are_typed_whether_or_not_they_have_rows(looping, stored):
    run, empty = open_run(looping), open_run(looping).between(900, 901)
    for table in TABLES:
        frame = run.frame(table)
        assert empty.frame(table).schema.items() <= frame.schema.items()
        assert frame.columns[: len(TABLES[table])] == list(TABLES[table])
    assert run.frame("experts")["counts"].to_list() == stored(looping, "experts")["counts"].tolist()
    assert run.frame("steps").schema["position_loss"] == pl.List(pl.Float64)
    assert run.frame("tensors", ("grad",), ["norm"]).columns == ["attempt", "step", "norm"]
    with pytest.raises(UserError, match="no table 'step'"):
        run.frame("step")


def test_unknown_is_null_and_nan_is_nan():
    steps = open_run(ROOT / "tests/daemon/format-1").frame("steps")
    assert (math.isnan(steps["loss"][2]), steps["loss"][3], steps["partial_loss"][3]) == (True, None, 2)


def test_a_revision_replaces_all_of_a_steps_rows(tmp_path, append):
    append(tmp_path, groups=[{"step": step, "name": "old", "grad_norm": 1} for step in (1, 2)])
    late = {"step": 1, "name": "new", "partial": {"grad_norm": math.inf}, "revision": 1}
    groups = open_run(append(tmp_path, segment=2, groups=[late])).frame("groups")
    assert groups.select("name", "grad_norm").rows() == [("new", None), ("old", 1)]
    assert groups["partial"].struct["grad_norm"].to_list() == [math.inf, None]


def test_a_name_logged_as_a_number_and_later_as_a_vector(tmp_path, append):
    append(tmp_path, steps=[{"step": 1, "^.*$": 1}, {"step": 2}])
    append(tmp_path, segment=2, steps=[{"step": 3, "^.*$": [2, 3]}])
    assert open_run(tmp_path).frame("steps")["^.*$"].to_list() == [[1], None, [2, 3]]


def test_forwarders_count_only_for_attempts_that_no_root_has(tmp_path, append):
    for attempt in (1, 2):
        rows = {
            "steps": [{"step": step, "partial_loss": 9} for step in (1, 2)],
            "ranks": [{"step": 1, "rank": 7}],
        }
        append(tmp_path, "leaf.node-0a1b2c3d", attempt, **rows)
    append(tmp_path, "root", steps=[{"step": 1, "loss": 1}])
    run = open_run(append(tmp_path, ".state", steps=[{"step": 5}]), all_attempts=True)
    assert run.frame("steps").select("attempt", "step", "loss").rows() == [
        (1, 1, 1),
        (2, 1, None),
        (2, 2, None),
    ]
    assert run.frame("ranks")["attempt"].to_list() == [2]


def test_a_range_of_steps_leaves_other_files_unread(tmp_path, append):
    append(tmp_path, segment=2, steps=[{"step": step} for step in range(11, 20)])
    (tmp_path / "nodes/node/steps/0001-000001.steps-1-10.jsonl.gz").write_text("junk")
    assert open_run(tmp_path).between(11, 12).frame("steps")["step"].to_list() == [11, 12]


def test_the_recent_rows_are_whole_steps(spiky, monkeypatch):
    monkeypatch.setattr(reader, "_RECENT_BYTES", 1000)
    steps = open_run(spiky).recent().frame("tensors")["step"]
    assert (steps.max(), set(steps.value_counts()["count"]), len(steps) < 20) == (5000, {4}, True)


@pytest.mark.parametrize("line", ['{"step": 1}', "[1]", '{"attempt": 1, "step": "x", "revision": 0}', "{"])
@pytest.mark.parametrize("table", ["steps", "ranks"])
def test_a_damaged_line_names_its_file(tmp_path, append, table, line):
    append(tmp_path, **{table: [{"step": 1}]})
    with next(tmp_path.rglob("*.jsonl")).open("a") as file:
        print(line, file=file)
    with pytest.raises(UserError, match=r"0001-000001\.jsonl is damaged"):
        open_run(tmp_path).frame(table)


def test_a_range_of_steps_keeps_the_incidents_that_reach_into_it(tmp_path, append):
    ends = {1: 4, 2: 5, 3: None, 9: 12, 10: None}
    append(tmp_path, alerts=[{"step": step, "kind": "a", "end_step": end} for step, end in ends.items()])
    assert [row["step"] for row in open_run(tmp_path).between(5, 9).rows("alerts")] == [2, 3, 9]


@pytest.mark.parametrize("number", [0.1, math.inf])
@pytest.mark.parametrize("table", ROW_KEYS)
def test_every_declared_column_comes_back_as_written(tmp_path, append, table, number):
    values = {"int": 1, "float": number, "text": "a", "bool": True, "list": [1, 2], "floats": [number]}
    row = {name: values.get(column.kind) for name, column in TABLES[table].items()}
    row |= {name: ["a"] for name in ("symptoms", "sample_ids") if name in row}
    run = open_run(append(tmp_path, **{table: [row]}))
    assert run.frame(table).to_dicts() == run.rows(table) == [row]
