"""What only a GPU can show. The same tests run on the CPU, which keeps their own code working."""

from unittest import mock

import pytest
import torch

from tests.jobs import kernel_cases as cases
from tests.jobs.on_device import STEPS, syncs_raise
from tests.support.expect import assert_tensors, assert_unharmed
from trainvitals import notices
from trainvitals.kernels import fused_cuda, portable
from trainvitals.kernels.reading import Transfer
from trainvitals.kernels.summarise import Summariser

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
DEVICES = [pytest.param("cpu", marks=pytest.mark.wide), pytest.param("cuda", marks=needs_cuda)]
ALL_SIGNALS = {"SIGNALS": "all"}


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def fused_only():
    """Waits for each trial and refuses the portable path, which would hide a broken kernel."""
    summarise = Summariser(fused=True)

    def call(tensors, by_token=False):
        summarise(tensors, by_token)
        if tensors[0].is_cuda:
            torch.cuda.synchronize(tensors[0].device)
        with mock.patch.object(portable, "reduce", wraps=portable.reduce) as plain:
            reading = summarise(tensors, by_token)
        assert fused_cuda.PART not in notices.failed_parts, notices.notes
        assert tensors[0].is_cpu or not any(call.args[0] for call in plain.call_args_list)
        return reading

    return call


@pytest.mark.parametrize("dtype", cases.DTYPES)
@pytest.mark.parametrize("check", [cases.check_lists, cases.check_activations])
@pytest.mark.parametrize("fused", [True, False])
def test_kernels_agree_with_float64(device, fused_only, fused, check, dtype):
    for seed, largest in enumerate([20_000, 3_000_000 if device == "cuda" else 50_000]):
        check(fused_only if fused else Summariser(fused=False), dtype, device, seed, largest)


def test_every_element_of_a_huge_tensor_counts(device, fused_only):
    width = 4096
    tokens = 2**31 // width + 3 if device == "cuda" else 300
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GiB on the device")
    tensor = torch.ones(tokens, width, dtype=torch.bfloat16, device=device)
    tensor[-1] = 0
    tensor[-1, -1] = -64
    for tensors, by_token in (([tensor], True), ([tensor], False), ([tensor, tensor[0]], False)):
        row = cases.rows_of(fused_only(tensors, by_token))[0]
        assert (row["count"], row["zeros"], row["min"], row["max"]) == (tensor.numel(), width - 1, -64, 1)
        assert row["norm"] == pytest.approx(tensor.numel() ** 0.5)
        assert row["token_norm"] == (pytest.approx(64) if by_token else None)


@pytest.mark.parametrize("fused", [True, False])
def test_summaries_never_sync_even_on_first_use(device, fused):
    tensors = [cases.make("normal", (40, 72), dtype, device) for dtype in cases.DTYPES]
    summarise = Summariser(fused)
    for _ in range(2):
        with syncs_raise(device):
            Transfer([summarise(tensors), summarise(tensors[:1], True)]).arrived()
        tensors[0].cpu()
    assert fused_cuda.PART not in notices.failed_parts, notices.notes


@needs_cuda
def test_launch_follows_the_tensors_device_and_current_stream():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    tensor = torch.zeros(64, 256, device=device)
    summarise = Summariser(fused=True)
    summarise([tensor], True)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        # A kernel on any other stream would read the tensor before it is filled.
        torch.cuda._sleep(500_000_000)
        tensor.fill_(2)
        with torch.cuda.device(0):
            (row,) = cases.rows_of(summarise([tensor], True))
    assert (row["min"], row["token_norm"]) == (2, pytest.approx(32))
    assert fused_cuda.PART not in notices.failed_parts, notices.notes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_job_is_unharmed_and_measured(lab, device, dtype):
    probed = lab.probed("on_device.train", settings=ALL_SIGNALS, device=device, dtype=dtype)
    bare = lab.bare("on_device.train", device=device, dtype=dtype)
    assert_unharmed(probed, bare)
    assert probed.column("grad_norm") == pytest.approx(bare.results[0]["norms"], rel=1e-4)
    assert_tensors(probed.tensors(), bare.results[0]["tensors"], signals=["grad"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_evidence_and_audit_pass_and_change_no_bit(lab, device, dtype):
    job = {"device": device, "dtype": dtype}
    probed = lab.probed("on_device.train", settings={"SIGNALS": "default,evidence,audit"}, **job)
    assert_unharmed(probed, lab.bare("on_device.train", **job))
    assert {row["verdict"] for row in probed.run.rows("audit")} - {"skipped"} == {"pass"}
    norms = [
        row["l2"] for row in probed.run.between(1, 1).rows("evidence") if row["stage"] == "grad_before_clip"
    ]
    assert sum(it**2 for it in norms) ** 0.5 == pytest.approx(probed.column("grad_norm")[0], rel=1e-4)


def test_job_never_syncs(lab, device):
    """A sync inside the probe would turn a part of it off, which `probed` refuses."""
    probed = lab.probed("on_device.train", settings=ALL_SIGNALS, device=device, forbid_syncs=True)
    assert probed.column("grad_norm") == pytest.approx(probed.results[0]["norms"], rel=1e-4)


@pytest.mark.parametrize("whole_step", [False, True])
def test_graph_replay_shows_no_frozen_values(lab, device, whole_step):
    job = {"device": device, "eager_steps": 3, "whole_step": whole_step}
    probed = lab.probed("on_device.train_in_graph", settings=ALL_SIGNALS, **job)
    bare = lab.bare("on_device.train_in_graph", **job)
    assert_unharmed(probed, bare)
    # No Python runs in a replayed step, so the probe cannot see one.
    seen = job["eager_steps"] if whole_step and device == "cuda" else STEPS
    assert probed.column("grad_norm") == pytest.approx(bare.results[0]["norms"][:seen], rel=1e-4)
    norms = [row["norm"] for key, row in probed.tensors().items() if key[1:3] == ("activation", "layers.0")]
    assert len(set(norms)) == len(norms) >= job["eager_steps"]
