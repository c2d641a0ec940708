"""What holds whatever the format."""

import gzip
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.processes import ROOT, trainvitals
from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.charts.survey import Survey
from trainvitals_daemon.charts.training import training
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.reports.export import as_csv, as_jsonl
from trainvitals_daemon.source import open_source

SAMPLES = sorted((Path(__file__).parent / "samples").iterdir())
PRINTED = [path for path in SAMPLES if path.suffix in (".log", ".jsonl")]
SHARED = ROOT.parent / "shared" / "data" / "logs"
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "capitals": lambda text: text.upper().replace("NULL", "null"),
    "title": lambda text: "Mon entraînement\n\n".encode("cp1252") + text.encode(),
    "colour": lambda text: re.sub(r"\d+\.\d+", "\x1b[1;32m\\g<0>\x1b[0m", text),
    "web page": lambda text: text.replace(" ", "\xa0"),
    "no last line end": str.rstrip,
}


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
@pytest.mark.parametrize("way", SAVED)
def test_however_it_was_saved(read, sample, way):
    assert read(SAVED[way](sample.read_text())).rows("steps") == open_source(sample).rows("steps")


@pytest.mark.parametrize("sample", PRINTED, ids=lambda path: path.name)
def test_rank_prefixes_and_other_output(read, sample):
    lines = sample.read_text().splitlines()
    text = "".join(f"[default0]:{line}\nNCCL INFO step 1 of 2\n[default1]:{line}\n" for line in lines)
    log = read(text)
    assert (log.rows("steps"), log.notes) == (open_source(sample).rows("steps"), [])


@given(st.lists(st.integers(0, 2), max_size=30))
def test_ranks_that_lag_make_no_attempts(read, cells, turns):
    pending = [[f"s:{step} trl:{9 - step:.4f}\n" for step in range(8)] for _ in range(3)]
    # The first step's collective makes every rank print it before any gets far ahead.
    order = [0, 1, *turns, *[0, 1, 2] * 8]
    log = read("".join(pending[rank].pop(0) for rank in order if pending[rank]), all_attempts=True)
    assert cells(log, "attempt", "step") == [(1, step) for step in range(1, 9)]


@given(st.lists(st.floats(), min_size=1, max_size=8), st.sampled_from([as_csv, as_jsonl]))
def test_an_export_reads_back_as_itself(read, cells, losses, write):
    steps = [1, 2, 3, 2, 3, 4, 5, 6]
    entries = [
        {"step": step, "loss": loss, "skipped": step == 3} for step, loss in zip(steps, losses, strict=False)
    ]
    log = read(entries, all_attempts=True)
    assert cells(log, "loss") == ["NaN" if math.isnan(loss) else loss for loss in losses]
    exported = b"".join(write(log, "steps"))
    assert b"".join(write(read(exported, all_attempts=True), "steps")) == exported


@settings(max_examples=500)
@given(
    st.sampled_from(SAMPLES), st.floats(0, 1), st.integers(0, 60), st.text('{}[]",;:|\n .-1en', max_size=4)
)
def test_damage_gives_rows_or_a_one_line_refusal(read, sample, where, lost, junk):
    text = sample.read_text()
    start = int(where * len(text))
    message = ""
    try:
        assert all(
            type(row["step"]) is int for row in read(text[:start] + junk + text[start + lost :]).rows("steps")
        )
    except UserError as error:
        message = str(error)
    assert "\n" not in message


def test_tables_that_a_log_lacks_are_empty(samples):
    log = open_source(samples / "steps.csv")
    for table in TABLES.keys() - {"steps"}:
        assert (log.rows(table), list(log.chunks(table))) == ([], [])
    assert list(log.rows("steps")[0])[: len(TABLES["steps"])] == list(TABLES["steps"])


def test_a_run_folder_is_still_a_source(tmp_path):
    assert open_source(ROOT / "tests/daemon/format-1").rows("ranks")
    with pytest.raises(UserError, match="neither a run folder nor a log"):
        open_source(tmp_path)


def test_export_replays_the_detectors_and_plot_finds_a_folder(tmp_path):
    norms = [500 if step == 60 else 1 + step % 3 / 10 for step in range(100)]
    log = tmp_path / "spiky.json"
    log.write_text(json.dumps({"step": list(range(100)), "grad_norm": norms, "val_loss": [1]}))
    done = trainvitals("export", log, "--table", "alerts", "--format", "jsonl")
    (alert,) = map(json.loads, done.stdout.splitlines())
    assert list(alert) == list(TABLES["alerts"])
    assert (alert["kind"], alert["step"], alert["end_step"]) == ("grad_spike", 60, 60)
    assert "val_loss has 1 values" in done.stderr
    assert trainvitals("plot", log, cwd=tmp_path).stdout.split() == ["spiky-figures/training.png"]
    assert (tmp_path / "spiky-figures/training.png").read_bytes().startswith(b"\x89PNG")


def test_a_curve_joins_sparse_points_but_not_across_a_silence(read):
    steps = [*range(40), *range(1000, 1010)]
    log = read([{"step": step, "lr": 1} | ({} if step % 5 else {"loss": 2}) for step in steps])
    loss, _, norm, _ = next(training(Survey(log))).panels
    np.testing.assert_array_equal(loss.lines[0].x, [*range(0, 40, 5), np.nan, 1000, 1005])
    assert (norm.lines, norm.absence) == ([], "not recorded")


@pytest.mark.skipif(not SHARED.exists(), reason="the public logs are absent")
@pytest.mark.parametrize(
    ("name", "count", "column", "peak"),
    [
        ("llmc/main.log", 19561, "grad_norm", (1, 15.37)),
        ("bloom/spike.log", 11, "grad_norm", (31219, 960.351)),
        ("megatron/mixtral_8x7b_lts_a100.json", 3094, "loss", (1, 12.66411)),
        ("hf-trainer/healthy.json", 60, "epoch", (300, 2)),
    ],
)
def test_public_logs(cells, name, count, column, peak):
    log = open_source(SHARED / name)
    known = [pair for pair in cells(log, "step", column) if pair[1] is not None]
    assert (len(log.rows("steps")), max(known, key=lambda pair: pair[1]), log.notes) == (count, peak, [])
