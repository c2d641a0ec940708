"""How findings become incidents."""

import math
import pickle

import pytest

from tests.support.streams import alerts, feed, healthy, replay, scaled
from trainvitals_daemon.detectors.incidents import Incidents


def test_symptom_extends_and_escalates_the_incident_that_it_follows():
    events = feed(Incidents(), scaled(scaled(healthy(), 200, grad_norm=6), 203, 205, loss=3))

    assert [(change, row["severity"]) for change, row in events] == [
        ("raised", "warning"),
        ("raised", "critical"),
        ("ended", "critical"),
    ]
    assert {(row["kind"], row["step"], row["last_healthy_step"]) for _, row in events} == {
        ("grad_spike", 200, 199)
    }
    row = events[-1].row
    assert (row["symptoms"], row["raised_step"], row["end_step"]) == (["loss_spike"], 203, 205)
    assert "gradient norm" in row["message"]
    assert "at step 203, loss" in row["message"]


def test_findings_of_one_step_page_once():
    events = feed(Incidents(), scaled(healthy(), 200, grad_norm=6, loss=3)[:200])
    assert [(change, row["kind"], row["severity"]) for change, row in events] == [
        ("raised", "grad_spike", "critical")
    ]


def test_nonfinite_opens_its_own_incident_and_absorbs_what_follows():
    rows = scaled(scaled(healthy(), 200, 206, grad_norm=50), 203, loss=math.nan)
    keys = ("kind", "step", "end_step", "symptoms", "last_healthy_step")
    assert [tuple(row[key] for key in keys) for row in alerts(rows)] == [
        ("grad_spike", 200, 202, [], 199),
        ("nonfinite", 203, 206, ["grad_spike"], 199),
    ]


def test_unrelated_faults_stay_apart():
    found = replay(scaled(scaled(healthy(), 190, 220, lr=0), 200, grad_norm=50))
    assert [each[:3] for each in found] == [
        ("zero_learning_rate", "critical", 190),
        ("grad_spike", "critical", 200),
    ]


def test_sparse_log_counts_observations():
    rows = scaled(scaled(healthy(every=500), 100_000, 101_000, grad_norm=6), 104_000, grad_norm=6)
    (row,) = alerts(rows)
    assert (row["last_healthy_step"], row["step"], row["end_step"]) == (99_500, 100_000, 104_000)


def test_rows_without_the_column_do_not_end_an_incident():
    rows = scaled(healthy(3000), 2000, 2100, grad_norm=50)
    (row,) = alerts([row | {"grad_norm": None} if row["step"] % 50 else row for row in rows])
    assert (row["last_healthy_step"], row["step"], row["end_step"]) == (1950, 2000, 2100)


def test_revisions_neither_page_nor_teach():
    rows = scaled(scaled(healthy(), 200, grad_norm=6), 300, 330, grad_norm=50, loss=3, lr=0)
    incidents, events = Incidents(), []
    for index, row in enumerate(rows):
        events += feed(incidents, [row])
        events += feed(incidents, [row, row, rows[max(index - 15, 0)]], is_revision=True)
    assert events == feed(Incidents(), rows)


def test_spike_that_only_late_data_shows_pages_once_and_ends():
    incidents, late = Incidents(), scaled(healthy(), 380, grad_norm=50)[379]
    feed(incidents, healthy())
    events = feed(incidents, [late, late], is_revision=True)
    assert [(change, row["step"]) for change, row in events] == [("raised", 380), ("ended", 380)]


def test_loss_that_always_comes_late_is_still_watched():
    incidents, events = Incidents(), []
    for row in scaled(healthy(), 200, loss=3):
        events += feed(incidents, [row | {"loss": None}]) + feed(incidents, [row], is_revision=True)
    assert [(change, row["kind"]) for change, row in events] == [
        ("raised", "loss_spike"),
        ("ended", "loss_spike"),
    ]


@pytest.mark.parametrize(("steps", "changes"), [(200, []), (201, ["ended"])])
def test_finish_ends_only_what_had_recovered(steps, changes):
    incidents = Incidents()
    feed(incidents, scaled(healthy(steps), 200, grad_norm=50))
    assert [event.change for event in incidents.finish()] == changes
    assert len(incidents.open) == 1 - len(changes)


@pytest.mark.parametrize("every", [1, 100])
def test_silenced_change_becomes_the_new_normal(every):
    incidents = Incidents()
    incidents.silences = [("all", 200 * every - 5, 200 * every - 1 + (every == 1))]
    rows = scaled(healthy(every=every), 200 * every, 400 * every, grad_norm=30, loss=3)
    found = replay(scaled(rows, 300 * every, grad_norm=20), incidents)
    assert [each[:3] for each in found] == [("grad_spike", "critical", 300 * every)]


def test_silence_is_for_its_kind_only():
    incidents = Incidents()
    incidents.silences = [("grad_spike", 1, 400)]
    found = replay(scaled(healthy(), 200, grad_norm=50, loss=3), incidents)
    assert [each[0] for each in found] == ["loss_spike"]


def test_silence_set_afterwards_ends_the_incident():
    incidents, rows = Incidents(), scaled(healthy(), 200, 400, grad_norm=30)
    feed(incidents, rows[:220])
    incidents.silences = [("grad_spike", 200, 200)]
    assert replay(rows[220:], incidents) == [("grad_spike", "critical", 200, 200, 220)]


def test_state_can_be_saved_in_the_middle_of_an_incident():
    incidents, rows = Incidents(), scaled(healthy(), 200, 240, grad_norm=30, loss=3)
    events = feed(incidents, rows[:210])
    events += feed(pickle.loads(pickle.dumps(incidents)), rows[210:])
    assert events == feed(Incidents(), rows)


@pytest.mark.parametrize("every", [2, 3, 6, 30])
def test_short_batches_do_not_hide_a_spike_in_a_full_one(every):
    rows = [row | {"tokens": 512 if row["step"] % every == 0 else 4096} for row in healthy()]
    assert [each[:3] for each in replay(scaled(rows, 301, grad_norm=20))] == [("grad_spike", "critical", 301)]
