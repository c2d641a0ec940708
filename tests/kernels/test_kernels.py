"""Both host kernels against NumPy in float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from tests.support.expect import assert_row, describe
from trainvitals import devices, notices
from trainvitals.kernels import portable
from trainvitals.kernels.summarise import Summariser
from trainvitals.protocol import summary

both_paths = pytest.mark.parametrize("fused", [True, False], ids=["fused", "portable"])
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def rows(tensors, fused, by_token=False):
    columns = summary.statistics(Summariser(fused)(tensors, by_token).value)
    assert not notices.failed_parts
    return [
        {name: None if math.isnan(values[row]) else values[row] for name, values in columns.items()}
        for row in range(len(tensors))
    ]


@st.composite
def tensors(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    shape = draw(st.sampled_from([(1,), (7,), (3, 5), (2, 3, 64), (4097,), (5, 3000), (2, 9000), (700, 33)]))
    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    values += draw(st.sampled_from([0, 0, 1, -1e3, 1e5]))
    if draw(st.booleans()):
        values *= torch.logspace(0, draw(st.sampled_from([-20, -6, 6])), values.numel()).view(shape)
    values *= 10.0 ** draw(st.sampled_from([0, 0, -4, 3, -12, -25, 25, -38]))
    for special in draw(
        st.lists(st.sampled_from([0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf, 1e6]), max_size=3)
    ):
        values[torch.rand(shape, generator=generator) < draw(st.sampled_from([1e-3, 0.3, 1]))] = special
    values = values.to(draw(st.sampled_from(FLOATS)))
    return draw(
        st.sampled_from([values, values.transpose(0, -1), values[..., ::2], values[:1].expand(shape)])
    )


@both_paths
@given(
    batch=st.lists(tensors(), min_size=1, max_size=4),
    by_token=st.booleans(),
    limit=st.sampled_from([9000, 1 << 18]),
)
def test_any_tensor_matches_float64(fused, batch, by_token, limit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "batch_elements", lambda _: limit)
        for row, tensor in zip(rows(batch, fused, by_token), batch, strict=True):
            assert_row(row, describe(tensor, by_token=by_token), 2e-5)


@both_paths
def test_weight_near_one_keeps_its_variance(fused):
    weight = 1 + 1e-3 * torch.randn(3_000_000, generator=torch.Generator().manual_seed(0))
    assert rows([weight], fused)[0]["var"] == pytest.approx(
        weight.double().var(correction=0).item(), rel=1e-5
    )


@both_paths
@pytest.mark.parametrize("value", [1e-25, 1e25, 3e38, 1e-44])
def test_finite_values_never_read_as_zero_or_infinite(fused, value):
    tensor = torch.tensor([value, -value] * 5000)
    assert rows([tensor], fused)[0]["norm"] == pytest.approx(100 * tensor[0].item(), rel=1e-5, abs=0)


@both_paths
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_precision_bit_pattern(fused, dtype):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    for row, tensor in zip(rows(list(patterns.split(64)), fused), patterns.split(64), strict=True):
        assert_row(row, describe(tensor), 2e-5)


@both_paths
def test_counts_stay_exact_beyond_float32(fused):
    tensor = torch.zeros(2**24 + 3, dtype=torch.bfloat16)
    tensor[-2:] = 1
    assert_row(rows([tensor], fused)[0], describe(tensor), 1e-6)


@both_paths
@pytest.mark.parametrize(
    "dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int64, torch.int8, torch.bool]
)
def test_other_number_types(fused, dtype):
    pair = [torch.arange(-6, 6).to(dtype), torch.arange(12).to(dtype)]
    for row, tensor in zip(rows(pair, fused), pair, strict=True):
        assert_row(row, describe(tensor), 1e-6)


@both_paths
def test_sparse_tensor_counts_its_implied_zeros(fused):
    sparse = torch.sparse_coo_tensor([[0, 2, 2]], [[1.0, 2], [3, 4], [-3, 1]], (9, 2), check_invariants=True)
    assert_row(rows([sparse], fused)[0], describe(sparse.to_dense()), 1e-6)


@both_paths
def test_complex_tensor_has_a_norm_but_no_order(fused):
    (row,) = rows([torch.tensor([3 + 4j, 0, 12j])], fused)
    assert (row["count"], row["zeros"], row["norm"]) == (3, 1, pytest.approx(13))
    assert [row[name] for name in ("mean", "var", "min", "max")] == [None] * 4


@both_paths
def test_negated_view_is_read_with_its_sign(fused):
    assert rows([torch._neg_view(torch.tensor([1.0, 2]))], fused)[0]["max"] == -1


@both_paths
def test_what_has_no_values_is_unknown_and_spoils_nothing(fused):
    freed = torch.ones(100)[50:]
    freed.untyped_storage().resize_(0)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
    unreadable = [None, torch.ones(3, device="meta"), fake, freed, jagged, torch._efficientzerotensor(4)]
    *unknown, empty, plain = rows([*unreadable, torch.ones(0, 3), torch.ones(4)], fused)

    assert all(set(row.values()) == {None} for row in unknown)
    assert (empty["count"], empty["mean"], plain["norm"]) == (0, None, 2)


def test_fused_path_runs_no_torch_operation(monkeypatch):
    monkeypatch.delattr(portable, "reduce")
    channels_last = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert [row["count"] for row in rows([torch.ones(9).bfloat16(), channels_last], fused=True)] == [9, 120]


@pytest.mark.parametrize(
    "view", [lambda logits: logits, lambda logits: logits[:, :-1]], ids=["whole", "sliced"]
)
def test_portable_path_makes_no_full_size_copy(view):
    logits = view(torch.ones(4, 512, 4096, dtype=torch.bfloat16))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        rows([logits], fused=False, by_token=True)
    assert 0 < np.max([event.self_cpu_memory_usage for event in trace.events()]) <= logits.nbytes // 8
