import math

from tests.support.expect import assert_tensors


def test_logged_values_reach_their_steps(lab):
    probed = lab.probed("api.logging", 2)

    assert probed.column("score") == [5.5] * 3
    assert probed.column("position_loss") == [[1, 0.5], [2, 0.5], [3, 0.5]]
    assert probed.column("ragged") == [[2, 3], None, [2, 3]]
    assert [log.count("log(ragged=...) is empty") for log in probed.logs] == [1, 0]
    assert probed.column("tokens") == [400] * 3
    assert probed.column("val_loss") == [None, 1, 1.5]
    assert [loss == 42 for loss in probed.column("loss")] == [False, True, False]
    assert (probed.column("lr"), probed.column("logged/lr")) == ([0.01] * 3, [7] * 3)
    assert probed.column("ratio") == [math.inf] * 3
    assert [row["sample_ids"] for row in probed.run.rows("ranks")][:2] == [[2**40, 1], [2**40 + 1, 1]]
    assert probed.logs[0].count("log(junk=...) is left out") == 1


def test_taps_inside_and_outside_the_model(lab):
    probed = lab.probed("api.tapping")
    assert_tensors(
        {key: row for key, row in probed.tensors().items() if row["layer"] is None}, probed.results[0]
    )


def test_set_step_numbers_steps_and_opens_them_for_logs(lab):
    probed = lab.probed("api.numbering", numbers=[0, None, 100, None, 102])
    assert [(row["step"], row["given"]) for row in probed.steps] == [
        (0, 0),
        (1, None),
        (100, 100),
        (101, None),
        (102, 102),
    ]


def test_going_back_is_a_new_attempt_of_the_same_run(lab):
    probed = lab.probed("api.numbering", numbers=[1, 2, 3, 2, 3, 4])
    assert [(row["attempt"], row["step"]) for row in probed.steps] == [(1, 1), (2, 2), (2, 3), (2, 4)]


def test_attach_turns_the_probe_on_and_detach_restores_torch(lab):
    outcome = lab.bare("api.attaching")

    assert outcome.results == [{"patched": True, "restored": True}]
    assert [(row["step"], row["lr"], row["tokens"]) for row in outcome.steps] == [
        (2, 0.005, 48),
        (3, 0.0025, 48),
    ]
    assert outcome.logs == [""]


def test_attach_obeys_an_explicit_off(lab):
    outcome = lab.bare("api.attaching", env={"TRAINVITALS": "off"})
    assert (outcome.results[0]["patched"], outcome.attempts) == (False, [])
