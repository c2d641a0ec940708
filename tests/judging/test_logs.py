"""Two logs against each other."""

import math

import pytest

from trainvitals_daemon.judging.compare import compare
from trainvitals_daemon.judging.presets import Preset
from trainvitals_daemon.source import open_source

SCHEDULE = [3e-4 * math.cos(step / 20) for step in range(30)]


@pytest.fixture
def judged(tmp_path):
    def write(name, rows, start):
        lines = (f"{step},{loss},{rate}\n" for step, (loss, rate) in enumerate(rows, start))
        (tmp_path / name).write_text("".join(("step,loss,lr\n", *lines)))
        return open_source(tmp_path / name)

    return lambda a, b, start=1: compare(
        write("a.csv", a, 1), write("b.csv", b, start), Preset.different_layout
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        (SCHEDULE, [f"{rate:.6f}" for rate in SCHEDULE], "same"),
        (SCHEDULE, [f"{rate * 1.01:.6f}" for rate in SCHEDULE], "different"),
        ([1e-6] * 30, [2e-6] * 30, "different"),
    ],
)
def test_a_rate_is_allowed_only_what_printing_did_to_it(judged, ours, theirs, verdict):
    assert judged(*([(2.5, rate) for rate in rates] for rates in (ours, theirs))).verdict == verdict


def test_runs_that_agree_on_a_nan_are_said_to(judged):
    rows = [(2.5, 0.1), ("nan", 0.1), ("nan", 0.1)]
    comparison = judged(rows, rows)
    assert comparison.verdict == "same"
    assert "Neither run has a finite loss on 2 of the steps, first on 2." in comparison.notes


def test_steps_that_count_from_0_are_pointed_out(judged):
    rows = [(3.5, 0.1), (2.5, 0.1), (1.5, 0.1)]
    assert "A counts its steps from 1 and B from 0" in judged(rows, rows, start=0).notes[0]
    assert not any("counts" in note for note in judged(rows, rows).notes)
