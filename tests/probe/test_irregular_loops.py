import shutil

import pytest

from tests.support.expect import assert_steps


@pytest.mark.parametrize(
    "name",
    [
        "second_model_later",
        "two_optimizers_made_up_front",
        "shared_encoder",
        "numbered_outer_loop",
        "gradient_surgery",
        "skipped_by_hand",
        "delayed_actor",
        "attack_between_steps",
        "clipper_only_for_its_norm",
        "thousands_of_micro_batches",
        "discarded_iterations",
        "accumulated_through_data",
        "losses_scaled_together",
        "optimizer_raises_after_its_closure",
        "file_name_that_is_not_utf8",
    ],
)
def test_steps_are_what_the_script_itself_saw(lab, name):
    probed = lab.probed("irregular.run", name=name)

    assert_steps(probed, probed.results[0], columns=("loss", "grad_norm"))
    assert set(probed.column("attempt")) == {1}
    assert probed.alerts == []
    assert [row["step"] for row in probed.steps if row["skipped"]] == [4] * (name == "skipped_by_hand")
    assert len(probed.notes) == (name == "numbered_outer_loop")


def test_learning_rate_column_stays_with_one_group(lab):
    rows = lab.probed("irregular.run", name="delayed_actor").steps[4:]
    assert {row["lr"] for row in rows} == {2e-5, None}
    assert {row["lr/0"] for row in rows} == {1e-5}


def test_very_long_step_pools_all_its_micro_batches(lab):
    assert (
        lab.probed("irregular.run", name="thousands_of_micro_batches").tensors()[2, "activation", "2"][
            "count"
        ]
        == 1500 * 32
    )


def test_discarded_iterations_leave_nothing_in_the_next_step(lab):
    probed = lab.probed("irregular.run", name="discarded_iterations")
    outputs = {row["count"] for key, row in probed.tensors().items() if key[1:] == ("activation", "0")}
    assert (set(probed.column("tokens")), outputs) == ({32}, {32 * 4})


def test_part_of_a_step_is_not_shown_as_its_loss(lab):
    assert lab.probed("irregular.run", name="ends_within_a_long_step").column("loss")[1:] == [None]


def test_a_job_that_never_steps_again_for_its_nans_is_reported(lab):
    assert [(it["kind"], it["step"]) for it in lab.probed("irregular.stuck_on_nan").alerts] == [
        ("nonfinite", 2)
    ]


def test_backward_without_steps_does_not_pile_up(lab):
    assert lab.probed("irregular.never_steps").results[0] < 200


@pytest.mark.parametrize("when", ["before", "after"])
def test_what_is_logged_of_a_batch_stays_with_its_step(lab, when):
    probed = lab.probed("irregular.logs_its_batch", when=when)
    assert probed.column("tokens") == probed.column("val_loss") == [1, 2, 3, 4]
    assert [row["sample_ids"] for row in probed.run.rows("ranks")] == [[1], [2], [3], [4]]


def test_an_epochs_short_last_batch_is_no_spike(lab):
    alerts = lab.probed("irregular.short_last_batches", settings={"INTERVAL": "100"}).alerts
    assert [it["step"] for it in alerts if it["kind"].endswith("spike")] == [1600]


def test_resume_takes_the_highest_count(lab):
    assert lab.probed("irregular.resumed_with_a_rarely_used_parameter").column("step") == [13]


def test_norms_of_single_layers_are_not_shown_as_the_models(lab):
    (row,) = lab.probed("irregular.clipped_per_layer").steps
    assert (row["reported_grad_norm"], row["clip_threshold"], row["clipped"]) == (None, 0.01, True)


def test_fresh_model_gets_a_fresh_baseline(lab):
    probed = lab.probed("irregular.fresh_model_with_larger_gradients")
    assert (len(probed.steps), probed.alerts) == (40, [])


def test_only_one_of_two_training_threads_is_followed(lab):
    probed = lab.probed("irregular.two_threads")

    assert_steps(probed, probed.results[0], columns=("loss", "grad_norm"))
    assert any("several threads" in note for note in probed.notes)


@pytest.mark.parametrize("how", ["frozen heap", "numbered first"])
def test_helper_that_keeps_the_model_is_not_the_model(lab, how):
    names = {
        name
        for _, signal, name in lab.probed("irregular.hidden_model", how=how).tensors()
        if signal == "param"
    }
    assert names == {"0.weight", "0.bias", "2.weight", "2.bias"}


def test_frozen_weights_are_not_kept_alive(lab):
    probed = lab.probed("irregular.frozen_weights_die_with_the_model")
    assert (probed.results, probed.tensors()[1, "param", "0.weight"]["count"]) == ([True], 32)


def test_taps_outside_the_model_count_except_in_evaluation(lab):
    rows = lab.probed("irregular.taps_outside_the_model").tensors()
    counts = {name: row["count"] for (_, signal, name), row in rows.items() if signal == "activation"}
    assert counts == {"0": 24, "1": 24, "2": 3, "aside": 3, "tap/0": 2, "afterwards": 3}


def test_validation_result_does_not_wait_for_the_next_forward(lab):
    assert lab.probed("irregular.ended_while_saving").column("val_loss") == [0.5]


@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        ({}, {"optimizer_count": 3}, [1, 2, 3, 4, 5, 6, 7]),
        ({"skip": True}, {"optimizer_count": 3}, [1, 2, 3, 4, 4, 5, 6, 7]),
        ({}, {"given": [3]}, [1, 2, 1, 2, 3, 4]),
    ],
    ids=["count", "count after a skip", "numbered late"],
)
def test_doubtful_numbers_hide_nothing(lab, first, second, shown):
    # The name is read when torch is imported, so all cases share a run, and take turns with its folder.
    settings = {"RUN": "doubtful"}
    shutil.rmtree(lab.daemon.archive / "doubtful", ignore_errors=True)
    lab.probed("irregular.restarted", settings=settings, **first)
    assert lab.probed("irregular.restarted", settings=settings, **second).column("step") == shown
