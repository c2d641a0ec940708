"""Trainer, Accelerate and PEFT, with nothing but the environment variable."""

import pytest

from tests.jobs import reference
from tests.support.expect import assert_steps, assert_tensors, assert_unharmed

wide = pytest.mark.wide


def assert_matches_log(probed):
    log = probed.results[0]["log"]
    assert probed.column("step") == [row["step"] for row in log]
    for ours, theirs in (("loss",) * 2, ("grad_norm",) * 2, ("reported_grad_norm", "grad_norm")):
        assert probed.column(ours) == pytest.approx([row[theirs] for row in log], rel=1e-4), ours
    assert probed.column("lr") == pytest.approx([row["learning_rate"] for row in log])


def test_fine_tuning_a_pretrained_model_matches_the_trainers_log(lab):
    probed = lab.probed("hugging_face.fine_tune")
    rows = probed.tensors()
    blocks = {f"transformer.h.{index}" for index in range(6)}

    def names(signal):
        return {key[2] for key in rows if key[:2] == (3, signal)}

    assert_matches_log(probed)
    assert names("activation") == {block + part for block in blocks for part in ("", ".attn", ".mlp")}
    assert names("activation_grad") == blocks
    assert names("grad") == set(probed.results[0]["parameters"])
    assert probed.notes == []


@wide
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (1, {"gradient_checkpointing": True, "eval_strategy": "steps", "eval_steps": 1}),
        (2, {}),
        (1, {"lora": True}),
        (2, {"lora": True, "zero": 3}),
    ],
    ids=["checkpointing-evaluation", "ddp", "lora", "lora-deepspeed"],
)
def test_trainer_gives_the_plain_loops_values(lab, ranks, options):
    probed = lab.probed("hugging_face.train", ranks, accumulation=2, **options)
    expected = lab.bare(
        "hugging_face.expected", 1, lora=options.get("lora", False), data_ranks=ranks
    ).results[0]

    assert_steps(probed, expected)
    assert_tensors(probed.tensors(), expected["tensors"])
    assert_matches_log(probed)
    assert probed.column("clipped") == [row["grad_norm"] > 1 for row in expected["steps"]]
    assert probed.notes == []
    assert_unharmed(probed, lab.bare("hugging_face.train", ranks, accumulation=2, **options))


@wide
def test_trainer_resumes_as_a_new_attempt_with_its_own_step_numbers(lab, folder):
    job = {"settings": {"RUN": "resumed-trainer"}, "output_dir": str(folder)}
    first = lab.probed("hugging_face.train", save_strategy="steps", save_steps=2, **job).steps
    resumed = lab.probed("hugging_face.train", resume=str(folder / "checkpoint-2"), **job)

    attempt = first[0]["attempt"]
    assert resumed.column("step") == [1, 2, 3, 4]
    assert resumed.column("attempt") == [attempt, attempt, attempt + 1, attempt + 1]
    assert resumed.column("grad_norm") == pytest.approx([row["grad_norm"] for row in first], rel=1e-6)


@wide
def test_accelerate_gives_the_single_process_values(lab):
    probed = lab.probed("hugging_face.accelerate", 2, accumulation=2)
    expected = reference.expected(2, [2] * 4)

    assert_steps(probed, expected)
    assert_tensors(probed.tensors(), expected["tensors"])
    assert probed.column("reported_grad_norm") == pytest.approx(probed.results[0]["norms"], rel=1e-6)
    assert probed.notes == []
    assert_unharmed(probed, lab.bare("hugging_face.accelerate", 2, accumulation=2))
