import pytest
import torch

from tests.support.processes import trainvitals
from trainvitals.kernels.rerun import Rerun

AUDIT = {"SIGNALS": "default,audit", "AUDIT_STEPS": "2"}


def with_verdict(outcome, verdict):
    return {(row["phase"], row["operator"]) for row in outcome.run.rows("audit") if row["verdict"] == verdict}


@pytest.mark.parametrize(
    ("job", "ranks", "options"),
    [
        ("audited", 1, {"dtype": "float32"}),
        ("audited", 1, {"dtype": "bfloat16"}),
        ("audited", 2, {"layout": "fsdp2"}),
        pytest.param("audited", 2, {"layout": "ddp"}, marks=pytest.mark.wide),
        pytest.param("audited", 2, {"layout": "tensor_parallel"}, marks=pytest.mark.wide),
        pytest.param("hugging_face", 1, {"family": "gpt2"}, marks=pytest.mark.wide),
        pytest.param("hugging_face", 1, {"family": "llama", "dtype": "bfloat16"}, marks=pytest.mark.wide),
        pytest.param("hugging_face", 1, {"family": "opt", "autocast": True}, marks=pytest.mark.wide),
    ],
)
def test_a_healthy_model_passes_and_trains_to_the_same_bits(lab, job, ranks, options):
    outcome = lab.probed(f"porting.{job}", ranks, AUDIT, **options)
    assert with_verdict(outcome, "fail") == set()
    assert {("forward", "aten.mm.default"), ("backward", "aten.mm.default")} <= with_verdict(outcome, "pass")
    rows = outcome.run.rows("audit")
    assert {row["step"] for row in rows} == {2}
    reasons = {row["reason"] for row in rows}
    assert ("random" in reasons, "collective" in reasons) == (job == "audited", ranks > 1)
    assert outcome.results == lab.bare(f"porting.{job}", ranks, **options).results


@pytest.mark.parametrize(
    ("phase", "operator"), [("forward", "port.cube"), ("backward", "port.cube_backward")]
)
def test_an_operator_that_is_slightly_wrong_is_named(lab, phase, operator):
    outcome = lab.probed("porting.audited", 1, AUDIT, wrong=phase)
    assert with_verdict(outcome, "fail") == {(phase, f"{operator}.default")}
    assert f"FAILED: {operator}.default in {phase}" in outcome.logs[0]
    (detail,) = (row for row in outcome.run.rows("audit_details") if not row["passed"])
    assert (detail["block"], detail["shape"], detail["dtype"]) == ("layers.1", [8, 6, 16], "float32")
    assert detail["max_rel_error"] == pytest.approx(1e-3, rel=0.01)
    result = trainvitals("verify", outcome.run.folder, check=False)
    assert result.returncode == 1
    assert f"first at step 2: {operator}.default in {phase}" in result.stdout


@pytest.mark.parametrize(("error", "passes"), [(0, True), (1e-3, False)])
def test_a_long_sum_that_cancels_is_allowed_its_rounding_and_no_more(error, passes):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.rand(shape, generator=generator) + 8 for shape in ((64, 1024), (1024, 64)))
    left[:, 512:] *= -1
    result = (left @ right) * (1 + error)
    (found,) = Rerun(torch.mm, (left, right), {}).deviations([result], lambda *given: [given[2]], "")
    assert found.passed == passes
