"""Real runs against each other."""

import json
import re
import shutil

import pytest

from tests.jobs.porting import AT, VICTIM
from tests.judging.conftest import EVIDENCE
from tests.support.archives import append
from tests.support.processes import trainvitals
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.judging.compare import compare
from trainvitals_daemon.judging.presets import Preset
from trainvitals_daemon.judging.verify import verify

wide = pytest.mark.wide


def judged(a, b, preset=Preset.different_layout):
    return compare(a.run, b.run, preset)


def by_key(outcome, column, stage, step=1):
    rows = outcome.run.rows("evidence")
    return {row["name"]: row[column] for row in rows if (row["step"], row["stage"]) == (step, stage)}


@pytest.mark.parametrize(
    ("layout", "ranks", "options"),
    [
        ("single", 1, {"parts": 4}),
        ("ddp", 2, {"parts": 2}),
        ("fsdp2", 2, {}),
        ("fsdp2_and_tensor_parallel", 4, {}),
        pytest.param("hsdp", 4, {}, marks=wide),
        pytest.param("fsdp1", 2, {"use_orig_params": True}, marks=wide),
        pytest.param("tensor_parallel", 2, {}, marks=wide),
    ],
)
def test_layouts_on_the_same_batches_are_the_same(port, alone, layout, ranks, options):
    other = port(layout, ranks, **options)
    identities = [
        [(it["identity"], it["samples"]) for it in run.run.rows("inputs")] for run in (alone, other)
    ]
    assert identities[0] == identities[1]
    assert len(set(identities[0])) == 4
    assert {samples for _, samples in identities[0]} == {8}
    for column in ("digest", "values", "shape"):
        ours = by_key(alone, column, "weight_before")
        assert len(ours) == 53
        assert None not in ours.values()
        assert by_key(other, column, "weight_before") == ours
    comparison = judged(alone, other)
    assert comparison.verdict == "same", comparison.message
    assert comparison.compared["evidence"] >= 4 * 53 * 8
    assert comparison.compared["tensors"] > 4 * 53


def test_a_resumed_run_is_exactly_an_unbroken_one(port, alone, tmp_path):
    for steps in ((1, 2), (3, 4)):
        resumed = port(settings={"RUN": "resumed"}, steps=steps, checkpoint=str(tmp_path / "saved"))
    comparison = judged(alone, resumed, Preset.exact)
    assert (comparison.verdict, comparison.steps) == ("same", (1, 4)), comparison.message


def test_a_lost_optimizer_state_shows_in_the_first_update(port, alone, tmp_path):
    for steps in ((1, AT - 1), (AT, 4)):
        resumed = port(steps=steps, checkpoint=str(tmp_path / "saved"), fault="state")
    comparison = judged(alone, resumed)
    assert (comparison.verdict, comparison.first.step, comparison.first.stage) == (
        "different",
        AT,
        "master_after",
    )
    assert {"state/step", "state/exp_avg"} <= set(comparison.departures_by_stage)


@pytest.mark.parametrize(
    ("fault", "verdict", "stage", "name"),
    [
        ("token", "cannot be judged", "inputs", None),
        ("target", "cannot be judged", "inputs", None),
        ("decay", "different", "master_after", ...),
        ("reduce", "different", "grad_before_clip", VICTIM),
        ("division", "different", "grad_before_clip", ...),
        ("bit", "different", "weight_before", VICTIM),
    ],
)
def test_a_fault_is_found_at_its_first_step_and_stage(port, alone, fault, verdict, stage, name):
    comparison = judged(alone, port("by_hand", 2, fault=fault))
    assert (comparison.verdict, comparison.first.step, comparison.first.stage) == (verdict, AT, stage)
    assert name in (..., comparison.first.name)


def test_a_second_launch_is_not_mixed_with_the_first(port, alone, tmp_path):
    folder = shutil.copytree(port("by_hand", 2, fault="bit").run.folder, tmp_path / "again")
    assert compare(alone.run, Run(folder), Preset.different_layout).verdict == "different"
    later = port(settings={"SIGNALS": "default"}, steps=(1, 2)).run.folder
    for path in later.glob("nodes/**/0001-*"):
        text = re.sub(r'(?m)^(\{"attempt":)?1,', r"\g<1>2,", path.read_text())
        (folder / path.relative_to(later)).with_name(path.name.replace("0001-", "0002-", 1)).write_text(text)

    comparison = compare(alone.run, Run(folder), Preset.different_layout)
    assert (comparison.verdict, comparison.steps) == ("same", (1, 2))
    assert not {"inputs", "evidence"} & set(comparison.compared)
    assert verify(Run(folder), None, 0.01).verdict == "pass"


def test_one_element_that_adam_steps_the_other_way_is_no_departure(tmp_path):
    def run(name, mean, rms=1.0):
        row = {
            "step": 1,
            "signal": "update",
            "name": "bias",
            "count": 16,
            "nonfinite": 0,
            "rms": rms,
            "mean": mean,
        }
        return Run(append(tmp_path / name, steps=[{"step": 1, "loss": 1}], tensors=[row]))

    ours, others = run("a", 0.25), (run("b", 0.125), run("c", -0.5), run("d", 0.25, 1.2))
    verdicts = [compare(ours, other, Preset.different_layout).verdict for other in others]
    assert verdicts == ["same", "different", "different"]
    assert compare(ours, others[0], Preset.exact).verdict == "different"


def test_statistics_alone_find_a_wrong_division(port, alone):
    comparison = judged(alone, port("by_hand", 2, {"SIGNALS": "default"}, fault="division"))
    assert (comparison.first.step, comparison.first.stage) == (AT, "grad")
    assert "inputs were not compared" in comparison.notes[-1]


def test_half_precision_is_known_beyond_the_steps_with_evidence(port):
    run = port(settings={"EVIDENCE_STEPS": "1"}, autocast=True).run.between(3, 4)
    assert compare(run, run, Preset.different_layout).rtol == 0.05


def test_the_drift_of_a_fused_attention_bias_is_no_departure(lab):
    runs = [
        lab.probed("porting.torch_encoder", ranks, layout=layout)
        for layout, ranks in (("single", 1), ("ddp", 2))
    ]
    comparison = judged(*runs)
    assert comparison.verdict == "same", comparison.message


@wide
@pytest.mark.parametrize(
    ("family", "autocast"), [("gpt2", False), ("opt", False), ("llama", True), ("gpt2", True)]
)
def test_rounding_under_adam_is_no_departure(lab, family, autocast):
    runs = [
        lab.probed("porting.hugging_face", ranks, EVIDENCE, family=family, layout=layout, autocast=autocast)
        for layout, ranks in (("single", 1), ("ddp", 2))
    ]
    comparison = judged(*runs)
    assert comparison.verdict == "same", comparison.message
    assert (comparison.compared["inputs"], comparison.rtol) == (3, 5e-2 if autocast else 1e-3)


def test_the_command_gives_text_json_a_page_and_exit_codes(port, alone, tmp_path):
    ours, decayed = alone.run.folder, port(fault="decay").run.folder
    same = trainvitals("compare", ours, decayed, "--preset", "exact", "--steps", f":{AT - 1}")
    assert same.stdout.startswith("SAME: on all 2 steps")
    different = trainvitals("compare", ours, decayed, "--json", "-o", tmp_path / "page.html", check=False)
    assert (different.returncode, json.loads(different.stdout)["first"]["step"]) == (1, AT)
    assert f"first at step {AT}, master_after" in (tmp_path / "page.html").read_text()
    for arguments, words in (
        ((decayed, "--steps", "9:"), "no step in common"),
        ((tmp_path / "absent",), "absent"),
    ):
        result = trainvitals("compare", ours, *arguments, check=False)
        assert result.returncode == 2
        assert words in result.stdout + result.stderr
