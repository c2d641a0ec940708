"""The Triton kernel. Each program reads one chunk and leaves the row that `chunks` describes.

A tile is LOADS loads, and each keeps its own accumulators, so threads meet only at the end of a
token or of the chunk. A token's body is read in aligned vectors of 16 bytes, and what lies before
or after those one element at a time. A chunk with non-finite values is read again, all that way.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from trainvitals.kernels import chunks

LOADS = tl.constexpr(512)
_COLUMNS = tl.constexpr(chunks.COLUMNS)
_SAMPLES = tl.constexpr(32)
_INFINITY = tl.constexpr(float("inf"))
# At worst: find non-finite values, then the scale, then the centre in two steps, then measure.
_MAX_PASSES = tl.constexpr(5)

_Compiler = Callable[[Callable[..., Any]], Any]
_inlined: _Compiler = triton.jit
_for_any_size: _Compiler = triton.jit(do_not_specialize=["source", "results", "size", "chunk", "width"])


@_inlined
def _scale_for(largest: tl.tensor) -> tl.tensor:
    """A power of two near `largest` and its inverse, both normal, so that scaling is exact."""
    exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 1), 253)
    scale, inverse = exponent << 23, (254 - exponent) << 23
    return scale.to(tl.float32, bitcast=True), inverse.to(tl.float32, bitcast=True)


@_inlined
def _guess(address: tl.tensor, size: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A scale, its inverse and a centre from a few elements, and whether any of those is not finite."""
    index = tl.arange(0, _SAMPLES)
    # The uneven spacing keeps the sample out of any single column of a matrix.
    offsets = (index * size // _SAMPLES + index * index) % size
    values = tl.load(address.to(tl.pointer_type(dtype)) + offsets).to(tl.float32)
    is_finite = tl.abs(values) < _INFINITY
    values = tl.where(is_finite, values, 0.0)
    finite = tl.sum(is_finite.to(tl.float32))
    largest = tl.max(tl.abs(values))
    # What is mostly zero, such as an embedding's second moment, tends to be small elsewhere.
    scale, inverse = _scale_for(tl.where(largest > 0, largest, 1e-12))
    return scale, inverse, tl.sum(values * inverse) / tl.maximum(finite, 1.0), finite < _SAMPLES


@_inlined
def _unpack(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The values in each load's four words. Triton's own widening of halves takes more instructions."""
    if dtype == tl.float32:
        values = words.to(tl.float32, bitcast=True)
    elif dtype == tl.bfloat16:
        values = tl.reshape(tl.join(words << 16, words & -65536), [LOADS, 8]).to(tl.float32, bitcast=True)
    else:
        halves = tl.reshape(tl.join(words, words >> 16), [LOADS, 8]).to(tl.int16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32)
    return values


@_inlined
def _fold(
    totals: tl.tensor, values: tl.tensor, counted: tl.tensor, inverse: tl.tensor, centre: tl.tensor
) -> tl.tensor:
    """Adds each load that is `counted` to its accumulators. The others must hold zeros."""
    zeros, low, high, residual, squares, magnitudes, token_squares = totals
    scaled = values * inverse
    deviations = scaled - centre
    return (
        zeros + tl.where(counted, tl.sum((values == 0).to(tl.float32), 1), 0.0),
        tl.where(counted, tl.minimum(low, tl.min(values, 1)), low),
        tl.where(counted, tl.maximum(high, tl.max(values, 1)), high),
        residual + tl.where(counted, tl.sum(deviations, 1), 0.0),
        squares + tl.where(counted, tl.sum(deviations * deviations, 1), 0.0),
        magnitudes + tl.sum(tl.abs(scaled), 1),
        token_squares + tl.sum(scaled * scaled, 1),
    )


@_inlined
def _scan(
    address: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    inverse: tl.tensor,
    centre: tl.tensor,
    careful: tl.tensor,
    dtype: tl.constexpr,
    lanes: tl.constexpr,
) -> tl.tensor:
    """One pass, with `lanes` of a tile's loads on each token. Unless `careful`, it trusts all are finite."""
    item_bytes: tl.constexpr = dtype.primitive_bitwidth // 8
    per_load: tl.constexpr = 16 // item_bytes
    tile_tokens: tl.constexpr = LOADS // lanes
    elements = address.to(tl.pointer_type(dtype))
    lane = tl.arange(0, LOADS) % lanes
    ragged = ((address & 15) != 0) | (width % per_load != 0)
    most_vectors = tl.where(careful, 0, width // per_load)
    most_singles = tl.where(careful, width, tl.where(ragged, 2 * per_load - 2, 0))

    nothing = tl.zeros([LOADS], tl.float32)
    zeros, residual, squares, magnitudes, nonfinite = nothing, nothing, nothing, nothing, nothing
    low, high = nothing + _INFINITY, nothing - _INFINITY
    token_norms = tl.zeros([tile_tokens], tl.float32)
    for first_token in range(0, tokens, tile_tokens):
        token = first_token + tl.arange(0, LOADS) // lanes
        length = tl.where(token < tokens, width, 0)
        start = token * width
        head = tl.minimum(-((address & 15).to(tl.int32) // item_bytes + start) & (per_load - 1), length)
        vectors = tl.minimum((length - head) // per_load, most_vectors)
        totals = zeros, low, high, residual, squares, magnitudes, nothing
        for first in range(0, most_singles, lanes):
            position = first + lane + tl.where(first + lane < head, 0, vectors * per_load)
            single = tl.load(elements + (start + position), position < length, 0.0).to(tl.float32)
            is_finite = tl.abs(single) < _INFINITY
            nonfinite += tl.where(is_finite, 0.0, 1.0)
            single = tl.where(is_finite, single, 0.0)
            totals = _fold(totals, single[:, None], is_finite & (position < length), inverse, centre)
        body = (elements + (start + head + lane * per_load)).to(tl.pointer_type(tl.int32))
        words = tl.multiple_of(body, 16)[:, None] + tl.arange(0, 4)[None, :]
        for first in range(0, most_vectors, lanes):
            wanted = lane < vectors - first
            loaded = tl.load(words + first * 4, wanted[:, None], 0)
            # The assembler would issue a thread's loads one at a time, to save registers. It moves no
            # load below a barrier and no arithmetic above a branch, even one that is always taken.
            tl.debug_barrier()
            if inverse > 0:
                totals = _fold(totals, _unpack(loaded, dtype), wanted, inverse, centre)
        zeros, low, high, residual, squares, magnitudes, token_squares = totals
        token_norms += tl.sqrt(tl.sum(tl.reshape(token_squares, [tile_tokens, lanes]), 1))
    finite = (tokens * width).to(tl.float32) - tl.sum(nonfinite)
    sums = tl.sum(residual), tl.sum(squares), tl.sum(magnitudes), tl.sum(token_norms)
    return finite, tl.sum(zeros), tl.min(low), tl.max(high), sums


@_for_any_size
def summarise(
    source: tl.int64,
    results: tl.int64,
    size: tl.int64,
    chunk: tl.int64,
    width: tl.int32,
    dtype: tl.constexpr,
    listed: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """If `listed`, `source` is a table of each chunk's address and size; else it is the one tensor.

    With `lanes`, chunks are whole tokens of `width`. No chunk has more than 2**24 elements.
    """
    program = tl.program_id(0).to(tl.int64)
    if listed:
        entry = source.to(tl.pointer_type(tl.int64)) + 2 * program
        address, length = tl.load(entry), tl.load(entry + 1).to(tl.int32)
    else:
        address = source + program * chunk * (dtype.primitive_bitwidth // 8)
        length = tl.minimum(size - program * chunk, chunk).to(tl.int32)
    if not lanes:
        width = length
    row = results.to(tl.pointer_type(tl.float32)) + program * _COLUMNS

    scale, inverse, centre, careful = _guess(address, length, dtype)
    passes_left = tl.full([], _MAX_PASSES, tl.int32)
    while passes_left > 0:
        passes_left -= 1
        finite, zeros, low, high, sums = _scan(
            address, length // width, width, inverse, centre, careful, dtype, lanes if lanes else LOADS
        )
        residual, squares, magnitudes, token_norms = sums
        columns = finite, zeros, low, high, scale, centre, residual, squares, magnitudes
        for index in tl.static_range(_COLUMNS - 1):
            tl.store(row + index, columns[index])
        tl.store(row + _COLUMNS - 1, token_norms if lanes else 0.0)

        largest, offset = tl.maximum(tl.maximum(high, -low), 0.0), residual / tl.maximum(finite, 1.0)
        if ((magnitudes < _INFINITY) | careful) == 0:
            careful = tl.full([], 1, tl.int1)
        elif (largest > 0) & ((largest * inverse < 1e-9) | (largest * inverse > 1e15)):
            scale, inverse = _scale_for(largest)
            centre = tl.zeros([], tl.float32)
        elif (low < high) & (residual * offset > 0.9 * squares):
            centre += offset
        else:
            passes_left = tl.zeros([], tl.int32)
