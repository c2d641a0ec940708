"""The things people do in a training loop, each against an independent computation."""

import math

import pytest

from tests.jobs.reference import expected
from tests.support.expect import assert_steps, assert_tensors, assert_unharmed
from trainvitals_daemon.archive.reader import Run

SHORT_LAST_GROUP = [4, 4, 4, 1]
SEEN = ("loss", "grad_norm")


@pytest.mark.parametrize(
    "job",
    [
        {"clip": "norm", "micro_batches": SHORT_LAST_GROUP},
        {"clip": "none", "micro_batches": [1, 2, 4, 2]},
        {"clip": "value"},
        {"clip": "norm_by_hand", "micro_batches": SHORT_LAST_GROUP},
        {"clip": "value_by_hand", "micro_batches": [2, 2, 2, 2]},
        {"clip": "rarely_by_hand", "micro_batches": [1] * 8, "spike_at": 8},
        {"scaler": "unscale"},
        {"scaler": "unscale", "clip": "norm_by_hand", "micro_batches": SHORT_LAST_GROUP},
        {"scaler": "unscale", "optimizer_options": {"fused": True}},
        {"scaler": "in_step", "clip": "none", "micro_batches": SHORT_LAST_GROUP},
        {
            "scaler": "in_step",
            "clip": "none",
            "optimizer_options": {"fused": True},
            "micro_batches": SHORT_LAST_GROUP,
        },
        {"closure": True, "micro_batches": [2, 2, 2, 2]},
        {"closure": True, "clip": "norm_by_hand"},
        *(
            {"checkpointing": kind, "micro_batches": [2, 1]}
            for kind in ("reentrant", "plain", "selective", "wrapper")
        ),
        *({"evaluation": kind} for kind in ("no_grad", "with_grad", "saliency")),
        {"ema": True},
        {"tied": True},
    ],
    ids=lambda job: "-".join(str(value) if isinstance(value, str) else key for key, value in job.items()),
)
def test_loop_gives_the_reference_values(lab, job):
    probed = lab.probed("gpt.train", **job)
    shared = {key: job[key] for key in job.keys() & {"micro_batches", "spike_at", "tied"}}
    reference = expected(clip=job.get("clip", "norm").removesuffix("_by_hand"), **shared)

    assert_steps(probed, reference)
    assert_tensors(probed.tensors(), reference["tensors"])
    assert probed.column("revision") == [0] * len(probed.steps)
    assert [alert["step"] for alert in probed.alerts] == ([job["spike_at"]] if "spike_at" in job else [])
    assert_unharmed(probed, lab.bare("gpt.train", **job))


def test_portable_kernel_is_invisible_to_selective_checkpointing(lab):
    probed = lab.probed("gpt.train", settings={"FUSED": "0"}, checkpointing="selective")

    assert_tensors(probed.tensors(), expected()["tensors"])
    assert_unharmed(probed, lab.bare("gpt.train", checkpointing="selective"))


@pytest.mark.parametrize(
    "job",
    [
        {"precision": "autocast"},
        {"precision": "bfloat16"},
        {"frozen": True},
        *({"optimizer": name} for name in ("SGD", "Adagrad", "RMSprop", "Adafactor", "Muon", "SparseAdam")),
    ],
    ids=str,
)
def test_precisions_and_optimizers(lab, job):
    probed = lab.probed("loops.witnessed", **job)

    assert_steps(probed, probed.results[0], columns=SEEN)
    assert_tensors(probed.tensors(), probed.results[0]["tensors"])
    assert_unharmed(probed, lab.bare("loops.witnessed", **job))


def test_largest_group_gives_the_learning_rate(lab):
    row = lab.probed("loops.witnessed", optimizer="Muon").steps[0]
    assert (row["lr"], row["lr/1"]) == (0.02, 0.01)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_overflow_is_one_quiet_skipped_step(lab, fused, unscale):
    probed = lab.probed("loops.overflowing", fused=fused, unscale=unscale)
    norms, own = probed.column("grad_norm"), probed.results[0]["norms"]

    assert probed.column("skipped") == [False, True, False, False]
    assert math.isnan(norms.pop(1))
    assert norms == pytest.approx(own[:1] + own[2:], rel=1e-5)
    assert probed.alerts == []
    assert_unharmed(probed, lab.bare("loops.overflowing", fused=fused, unscale=unscale))


def test_run_of_skips_alerts(lab):
    probed = lab.probed(
        "loops.overflowing", fused=False, unscale=True, overflows=list(range(3, 16)), steps=16
    )
    assert [(alert["kind"], alert["name"]) for alert in probed.alerts] == [("skipped_steps", "head.weight")]


@pytest.mark.parametrize("critic_steps", [1, 3])
def test_two_models_with_an_optimizer_each_share_a_step(lab, critic_steps):
    probed = lab.probed("loops.adversarial", critic_steps=critic_steps)
    rows = probed.tensors()

    assert_steps(probed, probed.results[0], columns=SEEN)
    assert {"Generator/0.weight", "Critic/2.bias"} <= {
        name for step, signal, name in rows if (step, signal) == (3, "grad")
    }
    assert rows[3, "activation", "Critic/2"]["count"] == 3 * 5
    assert_unharmed(probed, lab.bare("loops.adversarial", critic_steps=critic_steps))


def test_line_search_reports_its_first_evaluation(lab):
    probed = lab.probed("loops.line_search")

    assert_steps(probed, probed.results[0], columns=(*SEEN, "tokens"))
    assert_unharmed(probed, lab.bare("loops.line_search"))


def test_optimizers_that_step_inside_backward(lab):
    probed = lab.probed("loops.optimizer_in_backward")

    assert_steps(probed, probed.results[0], columns=SEEN)
    assert_unharmed(probed, lab.bare("loops.optimizer_in_backward"))


def test_new_optimizer_carries_the_count_on(lab):
    probed = lab.probed("loops.second_phase")
    assert [(row["step"], row["lr"]) for row in probed.steps] == list(enumerate([0.01] * 3 + [0.5] * 3, 1))


@pytest.mark.parametrize("reentrant", [False, True])
def test_every_cycle_of_a_looped_block_counts(lab, reentrant):
    probed = lab.probed("loops.looped", reentrant=reentrant)
    assert_tensors(
        {key: row for key, row in probed.tensors().items() if key[2] == "inner.layers.0"}, probed.results[0]
    )


@pytest.mark.parametrize("copied", [False, True])
def test_model_that_is_never_called_itself(lab, copied):
    probed = lab.probed("loops.root_never_called", copied=copied)

    assert_steps(probed, probed.results[0], columns=(*SEEN, "tokens"))
    assert_tensors(probed.tensors(), probed.results[0]["tensors"])


def test_model_without_blocks_falls_back_to_its_children(lab):
    probed = lab.probed("loops.without_blocks")

    assert_steps(probed, probed.results[0], columns=SEEN)
    assert probed.column("tokens_per_second") == [None]
    assert_tensors(probed.tensors(), probed.results[0]["tensors"])
    assert_unharmed(probed, lab.bare("loops.without_blocks"))


@pytest.mark.parametrize(
    ("load", "shown"),
    [
        ("all", [(1, 1), (1, 2), (1, 5), (2, 3), (2, 4)]),
        ("weights", [(1, 1), (1, 2), (1, 3), (1, 4), (1, 5), (2, 1), (2, 2)]),
    ],
)
def test_resume_hides_only_steps_known_to_be_run_again(lab, folder, load, shown):
    job = {"settings": {"RUN": f"resumed-{load}"}, "checkpoint_file": str(folder / "saved.pt")}
    lab.probed("loops.resumable", steps=[1, 2, 3, 4, 5], save_at=2, **job)
    resumed = lab.probed("loops.resumable", steps=[3, 4], load=load, **job)

    assert [(row["attempt"], row["step"]) for row in resumed.steps] == shown
    chunks = resumed.run.chunks("tensors")
    assert sorted({key for chunk in chunks for key in chunk["attempt", "step"].rows()}) == shown
    assert len(Run(resumed.run.folder, all_attempts=True).rows("steps")) == 7


def test_resumed_run_equals_an_unbroken_one(lab, folder):
    job = {"checkpoint_file": str(folder / "saved.pt")}
    lab.probed("loops.resumable", steps=[1, 2], save_at=2, **job)
    resumed = lab.probed("loops.resumable", steps=[3, 4], load="all", **job)
    reference = expected(clip="none")

    assert_steps(resumed, {"steps": reference["steps"][2:]})
    assert_tensors(resumed.tensors(), {key: row for key, row in reference["tensors"].items() if key[0] > 2})
    assert_unharmed(resumed, lab.bare("loops.resumable", steps=[1, 2, 3, 4], **job))


def test_periodic_signals_and_rows_follow_the_interval(lab):
    probed = lab.probed("gpt.train", settings={"INTERVAL": "3"}, micro_batches=[1] * 7)
    reference = expected(micro_batches=[1] * 7)

    assert_steps(probed, reference)
    assert_tensors(
        probed.tensors(), {key: row for key, row in reference["tensors"].items() if key[0] in (3, 6)}
    )
    assert [(row["step"], row["rank"], row["device"]) for row in probed.run.rows("ranks")] == [
        (3, 0, "cpu"),
        (6, 0, "cpu"),
    ]
