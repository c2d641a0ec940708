import math
import shutil

import pytest

from trainvitals_daemon.source import open_source


def series(values, start=1, end=15):
    values = dict(zip(["1", "5", "10", "15"], values, strict=True)) if start else values
    return {"start_step": start, "end_step": end, "step_interval": 5, "values": values}


def test_trainer_state(samples, cells):
    assert cells(
        open_source(samples / "trainer_state.json"), "step", "loss", "grad_norm", "lr", "val_loss"
    ) == [
        (10, 2.5, 1.25, 0.001, None),
        (20, 2.25, 1.125, 0.002, 2.375),
        (30, 2.125, 0.75, 0.003, None),
    ]


def test_a_checkpoint_folder_and_the_latest_in_an_output_folder(samples, tmp_path, cells):
    for name in ("checkpoint-9", "checkpoint-30"):
        (tmp_path / name).mkdir()
    (tmp_path / "checkpoint-9/trainer_state.json").write_text('{"log_history": [{"step": 9, "loss": 1}]}')
    shutil.copy(samples / "trainer_state.json", tmp_path / "checkpoint-30")
    assert cells(open_source(tmp_path / "checkpoint-9"), "step") == [9]
    assert cells(open_source(tmp_path), "step") == [10, 20, 30]


def test_golden_padding_is_unknown(samples, cells):
    log = open_source(samples / "golden.json")
    assert cells(log, "step", "loss", "step_seconds") == [(1, 10.5, None), (10, 9.25, 0.5)]
    assert log.rows("alerts") == []


@pytest.mark.parametrize(
    "document",
    [
        {"lm loss": series([3, 2, math.nan, math.nan])},
        {"lm loss": series([3, 2, "nan", "nan"]), "num-zeros": series([7, 7, 7, 7])},
    ],
)
def test_a_golden_run_that_ends_in_nan(read, cells, document):
    log = read(document)
    assert cells(log, "loss") == [3, 2, "NaN", "NaN"]
    assert (10, "nonfinite") in cells(log, "step", "kind", table="alerts")


def test_the_old_golden_layout(read, cells):
    log = read(
        {
            "lm loss": series([3, 2, 1], start=0),
            "lm loss vs samples": series([3, 2, 1], start=0),
            "num-zeros": series([7, 7], start=0, end=8),
            "iteration_timing_avg": 0.1,
        }
    )
    assert cells(log, "step", "loss") == [(1, 3), (6, 2), (11, 1)]
    assert not {"num-zeros", "lm loss vs samples"} & log.rows("steps")[0].keys()
    assert "num-zeros has another number of samples" in log.notes[0]


LISTS = {"step": [10, 20, 30, 40], "train_loss": [4, 3, 2, 1]}


@pytest.mark.parametrize(
    "validation",
    [
        {"val_loss": [5, 6], "val_step": [20, 40]},
        {"val_loss": [5, 6], "config": {"eval_interval": 20}},
        {"val_loss": [[20, 5], [40, 6]]},
        {"val_loss": [None, 5, None, 6]},
    ],
)
def test_validation_is_placed_where_its_steps_can_be_known(read, cells, validation):
    assert cells(read(LISTS | validation), "loss", "val_loss") == [(4, None), (3, 5), (2, None), (1, 6)]


@pytest.mark.parametrize("hint", [{}, {"eval_interval": 10}, {"val_step": [20]}])
def test_validation_is_never_placed_by_a_guess(read, hint):
    log = read(LISTS | {"val_loss": [5, 6]} | hint)
    assert "val_loss" not in log.rows("steps")[0]
    assert "val_loss has 2 values and step has 4, so its steps are unknown" in log.notes[0]


def test_jsonl_among_other_output(read, cells):
    log = read(
        '{"config": {"lr": 1}}\n'
        '[rank0]: {"step": 1, "train": {"loss": 2.5}, "name": "a", "ids": [1]}\n'
        'loading {"path" twice\n'
        '{"step": 2, "train": {"loss": NaN}}{"step": 3, "train": {"loss": "Infinity"}}\n'
        '{"step": 4, "train": {"lo'
    )
    assert cells(log, "step", "loss", "lr") == [(1, 2.5, None), (2, "NaN", None), (3, math.inf, None)]
    assert "line 5: the last entry is cut off" in log.notes[0]


def test_jsonl_that_splits_like_a_table(read, cells):
    log = read('{"lr": 1.0, "loss": 2.5, "step": 1.0}\n{"lr": 1.0, "loss": 2.25, "step": 2.0}\n')
    assert cells(log, "step", "loss") == [(1, 2.5), (2, 2.25)]


def test_an_array_of_objects(read, cells):
    assert cells(read([{"_step": 1, "loss": 2}, {"_step": 2, "loss": None, "lr": 1}]), "loss") == [2, None]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"step": 1, "loss": 2}\n{"step": 2, "loss": }\n', "line 2: not valid JSON"),
        ('{"step": 1, "loss": \n{"step": 2, "loss": 2}\n', "line 1: the JSON is cut off"),
        ('{"step": 1, "loss": 2}\n{"step": 2, "loss": [1]}\n', "line 2: loss [1] is not a number"),
        ('{\n"log_history": [\n{"step": 1,', "line 3: the JSON is cut off"),
        ({"log_history": [{"step": 1, "loss": "high"}]}, "entry 1: loss 'high' is not a number"),
        ({"step": [1, 2], "train_loss": [1]}, "train_loss has 1 values and step has 2"),
        ({"lm loss": series([1, 2, "x", 3])}, "step 10: lm loss 'x' is not a number"),
        ('{"step": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_refusals(refusal, content, cause):
    assert cause in refusal(content)
