"""On files that torch's SummaryWriter wrote."""

import math

import pytest
import torch
from torch.utils.tensorboard import SummaryWriter

from trainvitals_daemon.errors import UserError
from trainvitals_daemon.source import open_source


def write(folder, points, **options):
    with SummaryWriter(folder) as writer:
        for tag, value, step in points:
            writer.add_scalar(tag, value, step, **options)
    return max(folder.glob("*tfevents*"))


@pytest.mark.parametrize(
    "tags",
    [
        ("Loss/train", "Loss/val", "grad_norm", "lr"),
        ("train/loss", "eval/loss", "train/grad_norm", "train/learning_rate"),
        ("train_loss_step", "val_loss", "grad_2.0_norm_total", "lr-AdamW"),
        ("lm loss", "lm loss validation", "grad-norm", "learning-rate"),
        (
            "lm-loss-training/lm loss",
            "lm-loss-validation/lm loss validation",
            "grad-norm/grad-norm",
            "learning-rate/learning-rate",
        ),
        ("loss_metrics/global_avg_loss", "validation_metrics/loss", "grad_norm", "lr"),
    ],
    ids=["torch", "hugging face", "lightning", "megatron", "megatron-deepspeed", "torchtitan"],
)
def test_each_trainers_tags(tmp_path, cells, tags):
    points = [("hp_metric", -1, 0)]
    for step in (1, 2):
        for value, tag in enumerate(tags):
            points += [(tag, value + step, step), (f"{tag} vs samples", value + step, 512 * step)]
    path = write(tmp_path, [*points, ("train/train_loss", 9, 2)])
    for source in (path, tmp_path):
        log = open_source(source)
        assert cells(log, "step", "loss", "val_loss", "grad_norm", "lr") == [(1, 1, 2, 3, 4), (2, 2, 3, 4, 5)]
        assert cells(log, "time")[0] == pytest.approx(path.stat().st_mtime, abs=60)


@pytest.mark.parametrize("options", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}])
def test_zero_and_nan_in_each_encoding(tmp_path, cells, options):
    write(tmp_path, [("loss", 0.0, 0), ("loss", math.nan, 1), ("loss", 1.5, 2)], **options)
    assert cells(open_source(tmp_path), "loss") == [0, "NaN", 1.5]


def test_add_scalars_is_read_and_other_summaries_are_not(tmp_path, cells):
    with SummaryWriter(tmp_path) as writer:
        writer.add_text("config", "text", 0)
        writer.add_histogram("weights", torch.arange(9.0), 0)
        writer.add_scalars("Loss", {"train": 2, "val": 3}, 1)
    assert cells(open_source(tmp_path), "step", "loss", "val_loss") == [(1, 2, 3)]


@pytest.mark.parametrize("tag", ["loss", "epoch_loss"])
def test_a_folder_for_each_split(tmp_path, cells, tag):
    write(tmp_path / "train", [(tag, 2, 1)])
    write(tmp_path / "validation", [(tag, 3, 1)])
    assert cells(open_source(tmp_path), "loss", "val_loss") == [(2, 3)]


def test_a_second_file_that_goes_back_is_an_attempt(tmp_path, cells):
    write(tmp_path, [("loss", 3, step) for step in (1, 2, 3)]).rename(tmp_path / "events.out.tfevents.1")
    write(tmp_path, [("loss", 2, step) for step in (2, 3)])
    assert cells(open_source(tmp_path), "attempt", "loss") == [(1, 3), (2, 2), (2, 2)]


def test_one_run_is_found_below_and_several_are_not_mixed(tmp_path, cells):
    write(tmp_path / "logs/version_0", [("loss", 3, 1)])
    assert cells(open_source(tmp_path), "loss") == [3]
    write(tmp_path / "logs/version_1", [("loss", 2, 1)])
    with pytest.raises(UserError, match=r"2 TensorBoard runs; give one, such as .*version_1"):
        open_source(tmp_path)
    write(tmp_path / "baseline", [("loss", 1, 1)])
    with pytest.raises(UserError, match="3 TensorBoard runs"):
        open_source(tmp_path)


def test_a_torn_end_is_read_and_damage_before_it_is_refused(tmp_path, read, refusal, cells):
    data = write(tmp_path, [("loss", step, step) for step in (1, 2, 3)]).read_bytes()
    for lost in range(1, 40):
        for torn in (data[:-lost], data[:-lost] + bytes(100)):
            log = read(torn)
            assert cells(log, "loss")[:2] == [1, 2]
            assert "cut off" in log.notes[0]
    assert "checksum is wrong" in refusal(data.replace(b"loss", b"lose", 1))
