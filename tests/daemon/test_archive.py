import csv
import io
import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from tests.support.processes import ROOT, trainvitals
from tests.support.ranks import Rank, identity
from trainvitals.protocol import summary
from trainvitals.protocol.frames import Entry, Place
from trainvitals_daemon.archive import runs, segments
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.archive.writer import AttemptWriter
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.tensors import Tensors


@pytest.fixture
def segmented(folder, monkeypatch):
    """200 steps in many segments. Step 3 is revised last, when its segments are long closed."""
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 2000)
    index = TensorIndex()
    index.register([Entry("grad", "a"), Entry("grad", "b"), Entry("param", "a")], Place())
    with ThreadPoolExecutor(1) as compressor:
        writer = AttemptWriter(
            runs.node_folder(runs.assign(folder, identity(), False), None), 1, compressor, pytest.fail
        )
        for step, revision in [*((step, 0) for step in range(1, 201)), (3, 1)]:
            value = step + 1000 * revision
            records = np.array([summary.of_values(np.array([value]))] * 3)
            writer.write_tensors(step, revision, Tensors(index, np.arange(3), records, np.ones(3, bool)))
            writer.write_rows(
                "steps", step, [{"loss": value, "revision": revision} | ({"late": 1} if step > 150 else {})]
            )
    return folder / "job"


def test_reader_takes_the_latest_revision_across_segments(segmented):
    values = [1003 if step == 3 else step for step in range(1, 201)]
    run = Run(segmented)
    chunks = list(run.chunks("tensors"))

    assert len(list(segmented.glob("nodes/*/tensors/grad/*.steps-*.csv.gz"))) > 10
    assert max(map(len, chunks)) < 100
    assert [mean for chunk in chunks for mean in chunk["mean"]] == np.repeat(values, 3).tolist()
    assert [(row["loss"], row["late"]) for row in run.rows("steps")] == [
        (it, 1 if 150 < it < 999 else None) for it in values
    ]


def test_pandas_opens_the_files_as_they_are(segmented):
    tensors = pd.concat(map(pd.read_csv, segmented.glob("nodes/*/tensors/grad/*")))
    steps = pd.concat(pd.read_json(path, lines=True) for path in segmented.glob("nodes/*/steps/*"))
    assert (len(tensors), len(steps), tensors["norm"].max()) == (402, 201, 1003)
    assert json.loads((segmented / "run.json").read_text())["format"] == 1


def test_torn_last_line_costs_only_itself(segmented):
    for path in (*segmented.rglob("*.jsonl"), *segmented.rglob("*.csv")):
        with path.open("ab") as file:
            file.write(path.read_bytes().splitlines()[-1][:12])
    run = Run(segmented)
    assert (len(run.rows("steps")), sum(map(len, run.chunks("tensors")))) == (200, 600)


def test_what_is_not_a_readable_run_is_explained(segmented):
    with pytest.raises(UserError, match=r"a run folder.*; it holds 1, such as .*job"):
        Run(segmented.parent)
    next(segmented.rglob("*.jsonl.gz")).write_bytes(b"junk")
    with pytest.raises(UserError, match=r"cannot read .*jsonl\.gz"):
        Run(segmented).rows("steps")
    (segmented / "run.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="upgrade"):
        Run(segmented)


def test_export_keeps_text_as_text_and_unknown_as_empty(daemon):
    rank = Rank(daemon.endpoint)
    rank.entries = [Entry("grad", '=cmd|"x",y'), Entry("grad", "'quoted\n")]
    rank.step(1, loss=-math.inf, tokens=None)
    rank.log(1, **{"@name": -1.5, "vector": [1.0, math.nan]})
    rank.close()
    daemon.stop()

    def export(table, kind):
        return trainvitals("export", daemon.archive / "job", "--table", table, "--format", kind).stdout

    (row,) = csv.DictReader(io.StringIO(export("steps", "csv")))
    assert (row["loss"], row["tokens"], row["'@name"], row["vector"]) == (
        "-Infinity",
        "",
        "-1.5",
        '[1.0, "NaN"]',
    )
    row = json.loads(export("steps", "jsonl"), parse_constant=pytest.fail)
    assert (row["loss"], row["tokens"], row["@name"], row["missing_ranks"]) == ("-Infinity", None, -1.5, [])
    assert [json.loads(line)["name"] for line in export("tensors", "jsonl").splitlines()] == [
        '=cmd|"x",y',
        "'quoted\\n",
    ]
    assert pd.read_csv(io.StringIO(export("tensors", "csv")))["name"][0] == '\'=cmd|"x",y'
    assert export("alerts", "csv").startswith("attempt,step,kind,severity")


def test_archive_of_format_1_opens_whole():
    """The fixture is what a release wrote. It never changes: a new format gets a fixture of its own."""
    run = Run(ROOT / "tests/daemon/format-1")
    steps = run.rows("steps")

    assert [(row["attempt"], row["step"]) for row in steps] == [(1, 1), (1, 2), (2, 3), (2, 4)]
    assert (steps[0]["grad_norm"], steps[1]["val_loss"], steps[3]["missing_ranks"]) == (
        pytest.approx(50**0.5),
        0.5,
        [1],
    )
    assert math.isnan(steps[2]["loss"])
    assert [(row["kind"], row["end_step"]) for row in run.rows("alerts")] == [("nonfinite", 3)]
    assert len(run.rows("ranks")) == 7
    norms = [norm for chunk in run.chunks("tensors") for norm in chunk["norm"]]
    assert norms == [pytest.approx(18**0.5), pytest.approx(32**0.5)] * 3 + [None, None]
    assert [norm for chunk in run.chunks("partial_tensors") for norm in chunk["norm"]] == [3, 4]
