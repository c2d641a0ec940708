"""Choosing what is taken, at launch and while a job runs."""

import re

import numpy as np
import pytest
import torch

from tests.jobs.model import GPT, batch
from tests.jobs.reference import expected
from tests.support import inside
from tests.support.expect import assert_row, assert_steps, assert_tensors, assert_unharmed, describe
from tests.support.inside import keyed
from tests.support.processes import trainvitals


def names(job, signal, step=1):
    return {key[2] for key in job.tensors() if key[:2] == (step, signal)}


def steps_with(job, signal, table="tensors"):
    return sorted({key[0] for key, row in job.tensors(table).items() if key[1] == signal and row["count"]})


def test_targets_parameters_inputs_and_near_misses(lab):
    settings = {
        "SIGNALS": "default, activation_input",
        "TARGETS": "layers.[01].mlp.up, head; layers.2.atn",
        "PARAMETERS": "*.gain,*.Norm1.*",
        "PRINT_STRUCTURE": "on",
    }
    job = lab.probed("gpt.train", settings=settings)

    targets = {"layers.0.mlp.up", "layers.1.mlp.up", "head"}
    assert (
        names(job, "activation") == names(job, "activation_input") == names(job, "activation_grad") == targets
    )
    assert names(job, "param") == names(job, "exp_avg") == names(job, "update") == {"head.gain"}
    assert_steps(job, expected())
    model, seen = GPT().double(), []
    model.head.register_forward_hook(lambda _, args, output: seen.extend((args[0], output)))
    model(batch(1)[0])
    for signal, tensor in zip(("activation_input", "activation"), seen, strict=True):
        assert_row(job.tensors()[1, signal, "head"], describe(tensor, by_token=True), 1e-4)
    (log,) = job.logs
    assert "'layers.2.atn' in `targets` matches no module; the nearest are layers.2.attn" in log
    assert "'*.Norm1.*' in `parameters` matches no parameter; the nearest are layers.0.norm1.weight" in log
    assert log.count("the structure on rank 0") == 1
    assert re.search(r"layers\.3\.attn +Attention +attn +1 +float32\[8, 6, 16\] +float32\[8, 6, 16\]", log)
    assert re.search(r"head\.weight +float32\[61, 16\]", log)


def test_chosen_ranks_and_steps_leave_the_gradient_norm_whole(lab):
    job = lab.probed("gpt.train", 2, {"RANKS": "1", "FIRST_STEP": "2", "LAST_STEP": "3"}, layout="ddp")

    assert_steps(job, expected(data_ranks=2))
    assert (steps_with(job, "grad"), steps_with(job, "param")) == ([1, 2, 3, 4], [2, 3])
    assert (steps_with(job, "activation"), steps_with(job, "activation", "partial_tensors")) == ([], [2, 3])
    rows = job.run.rows("collapse")
    assert {(row["step"], row["effective_rank"], row["partial"]["rows"]) for row in rows} == {
        (2, None, 24),
        (3, None, 24),
    }


def test_micro_batch_rows_and_zero_threshold(lab):
    settings = {"MICRO_BATCHES": "1", "ZERO_THRESHOLD": "0.002"}
    job = lab.probed("recurrent.train", 2, settings, layout="ddp", parts=2, scaled=True)
    rows = {
        (row["step"], row["signal"], row["name"], row["cycle"], row["micro_batch"]): row
        for chunk in job.run.chunks("micro_batches")
        for row in chunk.iter_rows(named=True)
    }

    for part in (0, 1):
        one = [
            {"steps": {step: {"forwards": [it["forwards"][part]]} for step, it in result["steps"].items()}}
            for result in job.results
        ]
        for (step, *key), arrays in inside.pooled(one, "residual").items():
            zeros = {"zeros": int((np.abs(np.concatenate(arrays)) <= 0.002).sum())}
            assert_row(rows[step, "residual", *key, part], inside.figures(arrays, True) | zeros, 1e-4)
        assert rows[1, "activation_grad", "H_level.layers.0", 1, part]["count"] == 24 * 16
    tensors = job.tensors()
    for (step, name), facts in inside.parameters(job.results).items():
        assert tensors[step, "grad", name]["zeros"] == (np.abs(facts["grad"]) <= 0.002).sum()


def test_set_changes_a_live_run_from_the_step_named(lab):
    commands = [
        ["signals=grad,activation,spectrum", "Targets=head", "--at", "5"],
        ["interval=4", "--at", "7"],
        ["interval=2", "--at", "2"],
        ["zero_threshold=1"],
        ["signals=atention"],
        ["interval=2", "--run", "other"],
        ["ranks=1-7"],
    ]
    job = lab.probed("selecting.changed", commands=commands)

    assert [code for code, _ in job.results[0]] == [0, 0, 1, 1, 1, 1, 1]
    hints = [
        "from step 5",
        "from step 7",
        "name step 4",
        "cannot change",
        "did you mean attention",
        "no live run is",
        "its last is 0",
    ]
    assert all(hint in text for hint, (_, text) in zip(hints, job.results[0], strict=True)), job.results[0]
    assert (steps_with(job, "param"), steps_with(job, "grad")) == ([1, 2, 3, 4], [1, 2, 3, 4, 5, 6, 8])
    assert {row["step"] for row in job.run.rows("spectrum")} == {5, 6, 8}
    assert ("layers.0" in names(job, "activation", 4), names(job, "activation", 5)) == (True, {"head"})


def test_rank_that_hears_late_is_missing_for_that_signal(lab):
    commands = [["signals=default,activation_input", "--at", "4"], ["targets=default,head", "--at", "5"]]
    job = lab.probed("selecting.changed", 2, commands=commands, deaf_until=6)

    assert steps_with(job, "activation_input") == [6, 7, 8]
    assert steps_with(job, "activation_input", "partial_tensors") == [4, 5]
    assert [job.tensors()[step, "activation", "head"]["count"] for step in (5, 6)] == [None, 2 * 48 * 61]
    assert job.column("missing_ranks") == [[]] * 8
    assert None not in job.column("grad_norm")


def test_change_that_needs_recompiling_is_refused(lab):
    commands = [["signals=grad,activation_grad"], ["targets=head"], ["signals=grad,param", "--at", "4"]]
    job = lab.probed("selecting.changed", 1, {"SIGNALS": "grad"}, commands=commands, compiled=True, steps=4)

    assert [(code, "recompile" in text) for code, text in job.results[0]] == [
        (1, True),
        (1, True),
        (0, False),
    ]
    assert steps_with(job, "param") == [4]


def test_set_without_a_run_says_so(daemon):
    answer = trainvitals("set", "interval=1", "--endpoint", daemon.endpoint, check=False)
    assert (answer.returncode, "no run is live" in answer.stderr) == (1, True)


def test_attention_is_intercepted_only_on_the_steps_that_take_it(lab):
    assert lab.probed("selecting.intercepted").results == [([0, 0], 0)]
    assert lab.probed("selecting.intercepted", 1, {"SIGNALS": "all", "INTERVAL": "2"}).results == [
        ([0, 1], 0)
    ]


def test_collectives_before_and_after(lab):
    job = lab.probed("selecting.communicates", 2, {"SIGNALS": "all"})
    rows, lines = keyed(job.run, "collectives", "rank", "call_site"), job.results[0]["lines"]

    assert len(rows) == 2 * 2 * len(lines)
    first, second = torch.arange(6.0), torch.arange(6.0) + 10
    for rank, own in enumerate((first, second)):
        calls = {
            "sum": ("all_reduce", own, first + second),
            "gather": ("all_gather", own, torch.cat([first, second])),
            "broadcast": ("broadcast", own if rank else None, second),
            "late": ("all_reduce", own, second),
            "never": ("all_reduce", own, None),
            "send": ("recv", None, first) if rank else ("send", own, None),
        }
        for call, (operation, *sides) in calls.items():
            row = rows[2, rank, f"jobs/selecting.py:{lines[call]}"]
            assert (row["operation"], row["bytes"], row["call"]) == (operation, 24, 0)
            for side, tensor in zip(("before", "after"), sides, strict=True):
                for name in ("count", "zeros", "mean", "norm", "min", "max"):
                    value = None if tensor is None else pytest.approx(describe(tensor)[name])
                    assert row[f"{side}_{name}"] == value, (rank, call, side, name)
    assert_unharmed(job, lab.bare("selecting.communicates", 2))


def test_collectives_by_call_site(lab):
    settings = {"SIGNALS": "default,collectives", "CALL_SITES": "*fsdp_collectives*"}
    job = lab.probed("gpt.train", 2, settings, layout="fsdp2")

    rows = job.run.rows("collectives")
    assert {row["operation"] for row in rows} == {"all_gather", "reduce_scatter"}
    scattered = [row for row in rows if (row["step"], row["operation"]) == (2, "reduce_scatter")]
    # Gloo adds up, and FSDP then divides by the two ranks, or has gloo average.
    norm = np.linalg.norm([row["after_norm"] for row in scattered]) / job.column("grad_norm")[1]
    assert norm in (pytest.approx(1, rel=1e-4), pytest.approx(2, rel=1e-4))
    assert_tensors(job.tensors(), expected(data_ranks=2)["tensors"])
