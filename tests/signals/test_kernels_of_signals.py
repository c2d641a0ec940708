"""Counting, sampling and the digests, on generated inputs, against NumPy's float64."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import inside
from trainvitals import devices
from trainvitals.kernels import counting
from trainvitals.kernels.pieces import pieces, spread_rows, stride_for
from trainvitals.protocol.selection import Bins
from trainvitals.signals.collapse import _grams, _packed
from trainvitals.signals.spectrum import _iterate
from trainvitals_daemon.signals import collapse, spectrum

QUICK = settings(max_examples=60)
SEEDS, LIMITS = st.integers(0, 1 << 30), st.integers(6, 200)
DTYPES = st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16])
ELEMENTS = st.lists(
    st.floats(width=32) | st.floats(-4, 4, width=32) | st.integers(-40, 40).map(lambda it: it / 8),
    max_size=40,
)


def batches_of(limit):
    return mock.patch.object(devices, "batch_elements", return_value=limit)


def of_rank(seed, rows, columns, rank):
    generator = np.random.default_rng(seed)
    return generator.normal(size=(rows, rank)) @ generator.normal(size=(rank, columns))


@QUICK
@given(st.lists(st.integers(0, 6), min_size=1, max_size=4), LIMITS, st.booleans())
def test_pieces_hold_each_element_once_in_whole_tokens(shape, limit, transposed):
    first = torch.arange(math.prod(shape)).view(shape)
    second = first.transpose(0, -1).contiguous().transpose(0, -1) if transposed else first
    with batches_of(limit):
        found = list(pieces([first, second], shape[-1]))

    assert all(torch.equal(*pair) for pair in found)
    assert all(it.numel() <= limit and it.numel() % (shape[-1] or 1) == 0 for it, _ in found)
    assert torch.equal(torch.cat([it.flatten() for it, _ in found]), first.flatten())


@QUICK
@given(st.integers(0, 5000), st.integers(1, 100))
def test_samples_keep_to_their_size_and_to_no_one_column(length, count):
    stride = stride_for(length, count)
    assert len(range(0, length, stride)) <= count
    assert math.gcd(stride, length) == 1

    rows = spread_rows(torch.arange(length), count).tolist()
    assert len(rows) == min(length, count)
    for period in (it for it in range(1, 65) if length % it == 0):
        assert len({row % period for row in rows}) == min(period, len(rows))


@QUICK
@given(ELEMENTS, DTYPES, LIMITS, st.integers(-16, 16), st.integers(1, 40), st.sampled_from([1.0, 1024.0]))
def test_histogram_counts_each_element_in_its_bin(elements, dtype, limit, first, bins, scale):
    tensor, low, high = torch.tensor(elements).to(dtype), first / 8, (first + bins) / 8
    with batches_of(limit):
        counts = counting.histogram(tensor.tensor_split(2), Bins("grad", low, high, bins), scale)

    # Unscaling rounds as the tensor's own arithmetic would.
    values = (tensor.to(torch.promote_types(dtype, torch.float32)) / scale).double().numpy()
    assert counts.tolist() == [*inside.histogram(values, low, high, bins), (~np.isfinite(values)).sum()]


@QUICK
@given(ELEMENTS, DTYPES, LIMITS, st.sampled_from([2.0**-40, 0.125, 2.0**20]))
def test_near_zero_includes_the_threshold(elements, dtype, limit, threshold):
    tensor = torch.tensor(elements).to(dtype)
    with batches_of(limit):
        assert counting.near_zero(tensor, threshold) == (abs(tensor.double().numpy()) <= threshold).sum()


def collapse_of(rows):
    grams = _grams((torch.from_numpy(rows),)).numpy()
    return collapse.digest(_packed(1, *rows.shape, [grams])[0].astype(np.float64))


@QUICK
@given(
    SEEDS,
    st.integers(2, 64),
    st.integers(1, 96),
    st.integers(1, 64),
    st.sampled_from([0, 1, 1000]),
    st.sampled_from([1e-25, 1, 1e25]),
)
def test_collapse_at_any_rank_offset_and_scale(seed, tokens, width, rank, offset, scale):
    rows = ((of_rank(seed, tokens, width, rank) + offset) * scale).astype(np.float32)
    expected = inside.collapse(rows.astype(np.float64))
    assert collapse_of(rows) == pytest.approx([tokens, *expected.values()], rel=1e-2, abs=1e-5)


@pytest.mark.parametrize("tokens", [2, 7, 49, 64])
@pytest.mark.parametrize("widest", [torch.float64, torch.float32])
def test_equal_rows_have_rank_zero(tokens, widest):
    rows = np.repeat(of_rank(0, 1, 32, 1), tokens, axis=0).astype(np.float32)
    with mock.patch.object(devices, "widest_float", return_value=widest):
        assert collapse_of(rows) == pytest.approx([tokens, 0, math.nan, 1], nan_ok=True)


@QUICK
@given(
    SEEDS,
    st.integers(1, 40),
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([0, 1e-14, 1, 1e12]),
)
def test_spectrum_at_any_rank_and_scale(seed, rows, columns, rank, dtype, scale):
    matrix = torch.from_numpy(of_rank(seed, rows, columns, rank) * scale).to(dtype)
    with batches_of(600):
        found = spectrum.digest(_iterate(matrix).double().numpy())

    values = np.linalg.svd(matrix.double().numpy(), compute_uv=False)
    assert found == pytest.approx([(values**2).sum(), values[0] ** 2], rel=1e-3, abs=0)
