"""Checks of the CUDA path that run in Triton's interpreter, on host tensors that claim to be on CUDA.

The interpreter must be chosen before Triton is imported, so these run in a process of their own.
"""

import sys
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import interpreter_builder as builder

from tests.jobs import kernel_cases as cases
from trainvitals import notices
from trainvitals.kernels import fused_cuda, fused_cuda_kernel, fused_cuda_launch, fused_cuda_trial, portable
from trainvitals.kernels.chunks import COLUMNS, MAX_ELEMENTS
from trainvitals.kernels.fused_cuda_launch import Launcher
from trainvitals.kernels.summarise import Summariser


def run(name, *arguments):
    notices.notes.clear()
    notices.failed_parts.clear()
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True, create=True),
        mock.patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone, create=True),
        mock.patch.object(Summariser, "_cpu_kernel", None),
        np.errstate(all="ignore"),
    ):
        globals()[name](*arguments)


# Shared, so that each form of the kernel is tried once.
SUMMARISE = Summariser(fused=True)


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def agrees_with_float64(check, dtype, seed):
    with spy(portable, "reduce") as plain, spy(fused_cuda_trial, "_records") as trials:
        getattr(cases, check)(SUMMARISE, dtype, "cpu", seed, 20_000)
    assert not notices.notes
    assert sum(bool(call.args[0]) for call in plain.call_args_list) == trials.call_count // 2


def launches_once_per_dtype_and_per_activation():
    tensors = [cases.make("normal", (size,), dtype, "cpu") for size in (5, 20_000) for dtype in cases.DTYPES]
    unsuitable = [torch.randn(9, 9)[:, :4], torch.randn(5, dtype=torch.float64), torch.arange(4)]
    activation = torch.randn(3, 20, 256)
    SUMMARISE(tensors)
    SUMMARISE([activation], True)
    with spy(Launcher, "_launch") as launch:
        cases.check(SUMMARISE, unsuitable + tensors)
        assert launch.call_count == len(cases.DTYPES)
        cases.check(SUMMARISE, [activation], True)
        assert launch.call_count == len(cases.DTYPES) + 1
        cases.check(Summariser(fused=False), tensors)
        cases.check(Summariser(fused=False), [activation], True)
        assert launch.call_count == len(cases.DTYPES) + 1


def uploads_a_table_only_when_it_changes():
    tensors = [torch.randn(40), torch.randn(50)]
    SUMMARISE(tensors)
    with spy(fused_cuda_launch, "upload") as upload:
        tensors[0] += 1
        cases.check(SUMMARISE, tensors)
        assert upload.call_count == 0
        cases.check(SUMMARISE, [tensors[0], tensors[1][:30]])
        assert upload.call_count == 1


def reads_typical_values_once():
    torch.manual_seed(0)
    SUMMARISE([torch.ones(1), torch.ones(1)])
    with spy(fused_cuda_kernel._scan, "rewrite") as scan:
        SUMMARISE([cases.make(kind, (16_000,), "float32", "cpu") for kind in cases.TYPICAL])
        assert scan.call_count == len(cases.TYPICAL)
        SUMMARISE([cases.make("outlier", (16_000,), "float32", "cpu"), torch.ones(1)])
        assert scan.call_count > len(cases.TYPICAL) + 2


def carries_sums_across_many_tiles():
    """As every program does on a tensor of real size."""
    torch.manual_seed(0)
    with mock.patch.object(fused_cuda_launch, "_PROGRAMS_PER_TENSOR", 2):
        cases.check(SUMMARISE, [cases.make("narrow", (100_003,), "float32", "cpu", 1)])
        cases.check(SUMMARISE, [cases.make("second_moment", (101, 771), "bfloat16", "cpu", 1)], True)
    assert not notices.notes


def reaches_past_32_bits():
    """Runs only the last program of a tensor too large to allocate, whose tail alone exists."""
    tail = cases.make("normal", (100,), "bfloat16", "cpu")
    launcher, results = Launcher(tail.device, tail.dtype, False, 0), torch.zeros(2, COLUMNS)
    program = 300
    before = program * MAX_ELEMENTS
    with mock.patch.multiple(builder, set_grid_idx=mock.DEFAULT, grid_idx=(program, 0, 0), create=True):
        places = tail.data_ptr() - 2 * before, results.data_ptr() - 4 * COLUMNS * program
        launcher._kernel[1, 1, 1](*places, before + 100, MAX_ELEMENTS, 0, *launcher._constants)
    assert results[0, :4].tolist() == [100, 0, tail.min().item(), tail.max().item()]


def plans_few_rows_for_huge_tensors():
    spans = ((0, 1 << 40, 5_000_000_001), (1, 1 << 42, 3))
    table, rows, sizes = fused_cuda_launch._table(spans, 2, torch.device("cpu"), None)
    assert 1000 < len(rows) < 5000
    assert np.bincount(rows, sizes).tolist() == [size for _, _, size in spans]
    assert table[-2, 0] + 2 * table[-2, 1] == (1 << 40) + 2 * 5_000_000_001
    for size, width, tile_tokens in ((8192 * 768, 768, 16), (1 << 34, 4096, 4), (1 << 34, 0, 0)):
        chunk, _, sizes = fused_cuda_launch._cut(0, size, width, tile_tokens)
        assert 256 < len(sizes) <= 1024
        assert (sizes.sum(), chunk % (width or 1)) == (size, 0)
        assert chunk <= MAX_ELEMENTS


def waits_for_the_trial_on_the_portable_path():
    summarise, tensors = Summariser(fused=True), [torch.randn(70)]
    with spy(Launcher, "_launch") as launch:
        with mock.patch.object(fused_cuda_trial, "Transfer") as transfer:
            transfer.return_value.arrived.return_value = False
            cases.check(summarise, tensors)
            in_trial = launch.call_count
            cases.check(summarise, tensors)
        assert launch.call_count == in_trial
        transfer.return_value.arrived.return_value = True
        cases.check(summarise, tensors)
        assert launch.call_count == in_trial + 1


def gives_way(cause):
    summarise, tensors = Summariser(fused=True), [torch.randn(3, 70), torch.randn(2, 9)]
    cases.check(summarise, tensors, True)
    cases.check(summarise, tensors)
    assert len(notices.notes) == 1
    assert fused_cuda.PART in notices.notes[0]
    assert cause in notices.notes[0]
    return summarise


def gives_way_to_a_wrong_column(column):
    launch = Launcher._launch

    def wrong(*arguments):
        results = launch(*arguments)
        results.view(-1, COLUMNS)[:, column] += 1
        return results

    with mock.patch.object(Launcher, "_launch", wrong):
        summarise = gives_way("differs")
    with spy(Launcher, "_launch") as later:
        cases.check(summarise, [torch.randn(5, dtype=torch.float16)])
    assert not later.called


def gives_way_to_a_failed_compilation():
    with mock.patch.object(fused_cuda_kernel.summarise, "warmup", side_effect=RuntimeError("no ptxas")):
        gives_way("no ptxas")


def gives_way_without_triton():
    with mock.patch.dict(sys.modules, triton=None):
        for module in (fused_cuda_kernel, fused_cuda_launch, fused_cuda_trial):
            del sys.modules[module.__name__]
        gives_way("triton")
