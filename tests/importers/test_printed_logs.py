import pytest

from trainvitals_daemon.source import open_source


def line(step, loss="2.5", norm="1.0", skipped=0, nans=0, more=""):
    fields = [
        f" iteration {step:8d}/    1000",
        f"elapsed time per iteration (s): 2.00 | learning rate: 1.000E-04 | global batch size:    16{more}",
        *([f"lm loss: {loss}"] if loss else []),
        *([f"grad norm: {norm}"] if norm else []),
        f"number of skipped iterations: {skipped:3d} | number of nan iterations: {nans:3d} |\n",
    ]
    return " | ".join(fields)


def test_megatron_lm(samples, cells):
    log = open_source(samples / "megatron.log")
    assert cells(
        log, "step", "loss", "grad_norm", "lr", "skipped", "loss_scale", "val_loss", "test_loss"
    ) == [
        (1, None, None, 0, True, 65536, None, None),
        (2, 10.825, 12.5, 1e-5, False, 32768, None, None),
        (3, 10.5, 9.25, 2e-5, False, 32768, 10.25, None),
        (4, 10.125, 7, 3e-5, False, 32768, None, 10),
    ]
    assert cells(log, "time", "step_seconds", "tokens", "tokens_per_second")[1] == (
        1740830401,
        0.5,
        32768,
        65536,
    )
    assert log.notes == []


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("", None),
        (" | consumed samples: 160 | consumed tokens: 327680", 16384),
        (" | consumed samples: 160 | consumed tokens: 12345", None),
        (" | consumed samples: 160 | consumed tokens: 12345 | curriculum seqlen:   128", 1024),
        (" | actual seqlen:  512", 4096),
    ],
)
def test_throughput_needs_a_known_sequence_length(read, cells, more, expected):
    assert cells(read(line(10, more=more)), "tokens_per_second") == [expected]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (line(2, loss=None, norm="nan"), ("NaN", "NaN", False)),
        (line(2, loss=None, norm=None, skipped=1), (None, None, True)),
        (line(2, loss="0.000000E+00", norm="0.000", skipped=1), (None, None, True)),
        (line(2, loss=None, norm=None, skipped=1, nans=1), ("NaN", None, True)),
        (line(2, norm="inf"), (2.5, float("inf"), False)),
        (line(11, skipped=3), (2.5, 1, False)),
        (line(11, norm=None, skipped=3), (2.5, None, True)),
    ],
    ids=["nan", "skip", "skip as 0", "skip on nan", "inf", "earlier skips", "last skipped"],
)
def test_skipped_and_nan_iterations(read, cells, second, expected):
    assert cells(read(line(1) + second), "loss", "grad_norm", "skipped")[1] == expected


def test_a_torn_iteration_is_left_out_and_told(read, cells):
    log = read(line(1) + line(2)[:118])
    assert (cells(log, "step"), "cut off" in log.notes[0]) == ([1], True)


def test_a_garbled_loss_is_unknown_and_told(read, cells):
    log = read(line(1) + line(2, loss="2.4NCCL WARN") + line(3))
    assert cells(log, "loss") == [2.5, None, 2.5]
    assert "line 2: a value is not a number" in log.notes[0]


def test_two_ranks_on_one_line(read, cells):
    assert cells(read(line(1).rstrip() + line(2, loss="2.25")), "step", "loss") == [(1, 2.5), (2, 2.25)]


def test_each_validation_set_has_a_column(read, cells):
    log = read(
        line(5)
        + "[default7]:valid loss at iteration 5 | lm loss value: 2.0 |\n"
        + "[default7]:wiki loss at iteration 5 | lm loss value: 3.0 |\n"
        + " validation loss at the end of training for test data | lm loss value: 4.0 |\n"
    )
    assert cells(log, "loss", "val_loss", "val_loss/wiki", "test_loss") == [(2.5, 2, 3, 4)]


def test_a_restart_is_an_attempt_even_if_it_repeats_the_values(read, cells):
    text = "".join(map(line, [1, 2, 3, 4, 3, 5]))
    assert cells(read(text), "attempt", "step") == [(1, 1), (1, 2), (1, 4), (2, 3), (2, 5)]
    assert cells(read(text, all_attempts=True), "attempt") == [1, 1, 1, 1, 2, 2]


def test_an_incident_that_a_restart_undid_is_hidden_with_its_steps(read, cells):
    text = line(1) + line(2) + line(3, loss="nan") + line(2, loss="2.4") + line(3)
    assert read(text).rows("alerts") == []
    assert cells(read(text, True), "attempt", "step", "kind", table="alerts") == [(1, 3, "nonfinite")]


@pytest.mark.parametrize("name", ["llmc-output.log", "llmc-main.log"])
def test_both_llmc_formats_number_steps_alike(samples, cells, name):
    assert cells(open_source(samples / name), "step", "loss", "grad_norm", "lr", "val_loss", "hellaswag") == [
        (0, None, None, None, 11, None),
        (1, 11.5, 15.25, 1e-6, None, None),
        (2, 10.75, 14.5, 2e-6, None, None),
        (3, 10.25, 13.75, 3e-6, 10.125, 0.25),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "step    1/9 | loss 5.5 (+nanz)| norm 1.5 (+nanz)| lr 1e-3 | 250.00 ms | 4.5% bf16 MFU | 4096 tok/s",
        "step    1/9 | train loss 5.5 | norm 1.5 | lr 1.00e-03 | (250.00 ms | 4096 tok/s)",
        "step    1/9: train loss 5.5 (250.000000 ms, 4096 tok/s)",
        "step 0: train loss 5.5 (took 250.000000 ms)",
    ],
)
def test_each_llmc_program(read, cells, text):
    speed = 4096 if "tok/s" in text else None
    assert cells(read(text), "step", "loss", "step_seconds", "tokens_per_second") == [(1, 5.5, 0.25, speed)]


def test_llmc_nan_and_torn_line(read, cells):
    log = read("s:0 trl:5.5000\ns:1 trl:-nan\ns:2 trl:1")
    assert cells(log, "loss") == [5.5, "NaN"]
    assert "line 3: the last entry is cut off" in log.notes[0]
