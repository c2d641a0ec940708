"""CSV, and what all formats share: names, numbers, steps and limits."""

import gzip
import math

import pytest

from trainvitals_daemon.importers import file
from trainvitals_daemon.source import open_source


@pytest.mark.parametrize("name", ["steps.csv", "steps.jsonl", "lists.json"])
def test_the_usual_names(samples, cells, name):
    log = open_source(samples / name)
    assert cells(
        log, "attempt", "step", "loss", "val_loss", "lr", "grad_norm", "tokens_per_second", "epoch"
    ) == [
        (1, 10, 2.5, None, 0.001, 1.25, 12000.5, 0.1),
        (1, 20, 2.25, 2.375, 0.002, 1.125, 12500.5, 0.2),
        (1, 30, 2.125, None, 0.003, 0.75, 12250.5, 0.3),
    ]
    assert log.notes == []


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ",").replace("12000", "12.000"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: text.replace(",", " | ").replace("\n", " |\n"),
        lambda text: "# " + text.replace(",,", ",n/a,").replace(",", "   "),
        lambda text: "Training loss per step\nlr,0.001\n\n" + text + ",,,,,,\n",
        lambda text: text.replace("train_loss", "Train Loss").replace("tokens_per_sec", "Tokens/s"),
        lambda text: text.replace("\n20", "\nsaving, please wait\n" + text.split()[0] + "\n20"),
        lambda text: text.replace("2.25", "\"tensor(2.2500, device='cuda:0')\""),
        lambda text: text.replace("12000.5", '"12,000.5"'),
        lambda text: "\n".join([text.split()[0], *text.split()[:0:-1]]),
        lambda text: text + "40,2.",
    ],
)
def test_csv_as_people_save_it(samples, read, change):
    clean = samples / "steps.csv"
    assert read(change(clean.read_text())).rows("steps") == open_source(clean).rows("steps")


def test_a_chart_from_weights_and_biases(read, refusal, cells):
    def chart(*series):
        names = [f'"{name}{band}"' for name in series for band in ("", "__MIN", "__MAX")]
        return (
            ",".join(['"train/global_step"', *names]) + "\n" + '"10"' + ',"2.5","2","3"' * len(series) + "\n"
        )

    log = read(chart("lr 3 - long - _step", "lr 3 - long - train/loss"))
    assert cells(log, "step", "loss") == [(10, 2.5)]
    assert not [name for name in log.rows("steps")[0] if "__" in name]
    assert "charts 2 runs; export one, such as a" in refusal(chart("a - train/loss", "b - train/lr"))


def test_unknown_stays_apart_from_nan_and_zero(read, cells):
    log = read(
        "step,loss\n1,\n2,NaN\n3,-inf\n4,0\n5,n/a\n".replace("\n", ",1\n").replace("loss,1", "loss,lr")
    )
    assert cells(log, "loss") == [None, "NaN", -math.inf, 0, None]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("step;loss\n1;2,125\n2;0,5\n", [2.125, 0.5]), ("step;loss\n1;2.125\n2;1.500\n", [2.125, 1.5])],
)
def test_other_cells_settle_the_decimal_mark(read, cells, text, expected):
    assert cells(read(text), "loss") == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("step;loss\n1;2,125\n", "line 2: loss '2,125' could be 2125 or 2.125"),
        ("step,loss\n1,2.5\n\n2,about 3\n", "line 4: loss 'about 3' is not a number"),
        ("step,loss\n1,2.5\n2.5,2\n", "line 3: step '2.5' is not a whole number"),
        ("step,loss\n1,2.5\nmean,2.5\n", "line 3: step 'mean' is not a number"),
        ("step,loss\n1,2,5\n", "line 2: 3 cells under 2 column names"),
        ("step,loss,Loss\n1,2,3\n", "line 1: two columns are named loss"),
        ('step,loss,note\n1,2,"a\n2,3,b\n3,4,c\n', "line 2: a quote opens here"),
        ("step,loss\n", "no step with a number"),
        ("", "the file is empty"),
        ("Dear diary\n", "not a known log"),
        ("Estimating the loss\nstep 250: train loss 1.96, val loss 2.06\n", "not a known log"),
        ("steps:100 lr:0.001\n", "not a known log"),
        (b"PK\x03\x04\x14\0\0\0", "it is binary"),
        (b"\x1f\x8b\x08\0" + b"\xff" * 40, "gzip stream is damaged"),
    ],
)
def test_refusals_name_the_line_and_the_cause(refusal, content, cause):
    assert cause in refusal(content)


def test_the_best_name_gets_the_column_and_the_rest_pass_through(read, cells):
    log = read("global_step,step,train_loss,loss,time,H/L00/attn,comment\n7,1,9,2,30,4,fine\n")
    assert cells(log, "step", "loss", "train_loss", "log_step", "time", "log_time", "H/L00/attn") == [
        (7, 2, 9, 1, None, 30, 4)
    ]
    assert "comment" not in log.rows("steps")[0]


@pytest.mark.parametrize("stamp", ["1740830400", "1740830400000", "2025-03-01T13:00:00+01:00"])
def test_times(read, cells, stamp):
    assert cells(read(f"step,loss,timestamp\n1,2,{stamp}\n"), "time") == [1740830400]


@pytest.mark.parametrize(
    ("text", "steps", "note"),
    [
        ("epoch,loss\n0,3\n1,2\n", [1, 2], "no step column"),
        (
            "epoch,step,loss\n0,0,3\n0,1,3\n1,0,2\n1,1,2\n2,0,1\n",
            [0, 1, 2, 3, 4],
            "start again in each epoch",
        ),
        ("rank,step,loss\n0,1,3\n0,2,3\n1,1,2\n1,2,2\n", [1, 2], "only rank 0"),
        ("step,loss\n1,3\n1,2\n", [1], "several values of loss"),
        ("Step,Value\n1,3\n", [1], "no column is named as a loss"),
    ],
)
def test_what_was_assumed_is_told(read, cells, caplog, text, steps, note):
    assert cells(read(text), "attempt", "step") == [(1, step) for step in steps]
    assert note in caplog.text


def test_late_validation_is_no_restart(read, cells):
    log = read("step,loss,val_loss\n1,3,\n2,2,\n1,,4\n")
    assert cells(log, "attempt", "loss", "val_loss") == [(1, 3, 4), (1, 2, None)]


def test_a_cut_off_gzip_gives_what_it_holds(read, samples):
    log = read(gzip.compress((samples / "steps.csv").read_bytes())[:-8])
    assert len(log.rows("steps")) == 3
    assert "cut off" in log.notes[0]


def test_limits(refusal, monkeypatch):
    monkeypatch.setattr(file, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(file, "MAX_CELLS", 10_000)
    assert "limit of 1 MiB" in refusal(b"\n" * (2 << 20))
    assert "limit of 1 MiB" in refusal(gzip.compress(b"\n" * (2 << 20)))
    assert "limit of 10,000 cells" in refusal("step,loss\n" + "1,2\n" * 1000)
    assert "limit of 10,000 cells" in refusal("".join(f'{{"step": {n}, "x{n}": 1}}\n' for n in range(200)))
