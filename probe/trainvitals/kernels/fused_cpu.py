"""One pass over host memory, in Numba, that fills a summary record per tensor.

Blocks are summed in float32 so that they vectorise, and combined in float64. A block is scaled and
shifted to keep its squares in range and its variance from cancelling; the values that worked for
one block nearly always work for the next.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import float32, int32, types
from numba.extending import intrinsic, overload

from trainvitals.kernels.kinds import BFLOAT16, FLOAT16, FLOAT32
from trainvitals.protocol.summary import (
    ABS_SUM,
    COUNT,
    EMPTY,
    M2,
    MAX,
    MEAN,
    MIN,
    NONFINITE,
    TOKEN_NORM_SUM,
    TOKENS,
    WIDTH,
    ZEROS,
    Floats,
    Indices,
)

_BLOCK = 4096
_Compiler = Callable[[Callable[..., Any]], Any]

# No `nnan` or `ninf` here: those would let the compiler drop the checks for non-finite values.
_vectorised: _Compiler = numba.njit(fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")
_exact: _Compiler = numba.njit(error_model="numpy")
_exported: _Compiler = numba.njit("float64[:, ::1](int64[::1])", cache=True, nogil=True, error_model="numpy")


def _reinterpret(instruction: str, source: Any, target: Any) -> Any:
    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(arguments[0], context.get_value_type(target))

    return intrinsic(lambda _context, _value: (target(source), emit))


_pointer = _reinterpret("inttoptr", types.int64, types.voidptr)
_to_bits = _reinterpret("bitcast", float32, int32)
_from_bits = _reinterpret("bitcast", int32, float32)


def _number(element: Any) -> Any:
    """Numba has no half types, so bfloat16 travels as uint16 and float16 as int16."""


def _from_float16(element: Any) -> Any:
    magnitude = int32(element & 0x7FFF)
    normal = int32((magnitude << 13) + (0x70000000 if magnitude >= 0x7C00 else 0x38000000))
    value = float32(magnitude) * float32(2.0**-24) if magnitude < 0x400 else _from_bits(normal)
    return -value if element < 0 else value


def _number_by_type(element: Any) -> Any:
    if element == types.uint16:
        return lambda element: _from_bits(int32(int32(element) << 16))
    return _from_float16 if element == types.int16 else lambda element: element


overload(_number, strict=False)(_number_by_type)


@_exact
def _add(record: Any, size: int, mean: float, m2: float, abs_sum: float, low: float, high: float) -> None:
    """Folds finite elements into the record, whose COUNT holds only finite ones until the end."""
    before = record[COUNT]
    record[COUNT] = before + size
    offset = mean - record[MEAN]
    record[MEAN] += offset * (size / (before + size))
    record[M2] += m2 + offset * (before * size / (before + size)) * offset
    record[ABS_SUM] += abs_sum
    record[MIN] = min(record[MIN], low)
    record[MAX] = max(record[MAX], high)


@_exact
def _add_in_float64(record: Any, block: Any) -> None:
    size, total, abs_sum, low, high = 0, 0.0, 0.0, np.inf, -np.inf
    for element in block:
        value = np.float64(_number(element))
        if math.isfinite(value):
            size += 1
            total += value
            abs_sum += abs(value)
            low, high = min(low, value), max(high, value)
            record[ZEROS] += value == 0
    record[NONFINITE] += len(block) - size
    if size:
        mean, m2 = total / size, 0.0
        for element in block:
            if math.isfinite(_number(element)):
                m2 += (np.float64(_number(element)) - mean) ** 2
        _add(record, size, mean, m2, abs_sum, low, high)


@_exact
def _ordered(bits: Any) -> Any:
    """Maps a float's bits to an integer of the same order, NaN outermost. Its own inverse."""
    return int32(bits ^ int32(int32(bits >> 31) & int32(0x7FFFFFFF)))


@_vectorised
def _scan(block: Any, scale: Any, shift: Any) -> Any:
    low, high, zeros = int32(0x7FFFFFFF), int32(-0x80000000), int32(0)
    total, squares, magnitudes = float32(0), float32(0), float32(0)
    for index in range(len(block)):
        value = float32(_number(block[index]))
        key = _ordered(_to_bits(value))
        low, high = min(low, key), max(high, key)
        zeros = int32(zeros + int32(value == float32(0)))
        scaled = value * scale
        deviation = scaled - shift
        total += deviation
        squares += deviation * deviation
        magnitudes += abs(scaled)
    lowest, highest = _from_bits(_ordered(low)), _from_bits(_ordered(high))
    return np.float64(lowest), np.float64(highest), zeros, np.float64(total), np.float64(squares), magnitudes


@_exact
def _add_in_float32(record: Any, block: Any, scale: float, shift: float) -> tuple[float, float]:
    """Returns the scale and shift to try on the next block."""
    size = len(block)
    for _ in range(3):
        low, high, zeros, total, squares, magnitudes = _scan(block, float32(scale), float32(shift))
        if not (math.isfinite(low) and math.isfinite(high)):
            break
        largest = max(abs(low), abs(high))
        if low == high:
            record[ZEROS] += zeros
            _add(record, size, low, 0.0, largest * size, low, high)
            return scale, shift
        if not 1e-8 < largest * scale < 1e12:
            scale, shift = 2.0 ** min(max(-math.frexp(largest)[1], -120), 120), 0.0
        elif total * total > 0.75 * size * squares:
            shift = np.float64(float32(min(max(shift + total / size, low * scale), high * scale)))
        else:
            record[ZEROS] += zeros
            mean, m2 = (shift + total / size) / scale, (squares - total * total / size) / (scale * scale)
            _add(record, size, mean, m2, magnitudes / scale, low, high)
            return scale, shift
    _add_in_float64(record, block)
    return scale, shift


@_vectorised
def _squares(values: Any) -> float:
    quick = float32(0)
    for index in range(len(values)):
        quick += _number(values[index]) * _number(values[index])
    if 1e-25 < quick < 1e35:
        return np.float64(quick)
    exact = 0.0
    for index in range(len(values)):
        exact += np.float64(_number(values[index])) ** 2
    return exact


@_exact
def _add_tokens(record: Any, block: Any, start: int, width: int, carried: float) -> float:
    """Adds the norm of each token that ends in this block. Returns the unfinished one's squares."""
    begin, end = 0, width - start % width
    while end <= len(block):
        record[TOKEN_NORM_SUM] += math.sqrt(carried + _squares(block[begin:end]))
        begin, end, carried = end, end + width, 0.0
    unfinished: float = carried + _squares(block[begin:])
    return unfinished


@_exact
def _add_tensor(record: Any, elements: Any, width: int) -> None:
    scale, shift, carried = 1.0, 0.0, 0.0
    for start in range(0, len(elements), _BLOCK):
        block = elements[start : start + _BLOCK]
        if elements.itemsize == 8:
            _add_in_float64(record, block)
        else:
            scale, shift = _add_in_float32(record, block, scale, shift)
        if width:
            carried = _add_tokens(record, block, start, width, carried)
    record[COUNT] = len(elements)
    record[TOKENS] = len(elements) // width if width else 0


@_exported
def summarise(jobs: Indices) -> Floats:
    """`jobs` holds four numbers per tensor: address, elements, kind, and token width or 0."""
    records = np.empty((len(jobs) // 4, WIDTH))
    for row in range(len(records)):
        start, size, kind, width = (
            _pointer(jobs[4 * row]),
            jobs[4 * row + 1],
            jobs[4 * row + 2],
            jobs[4 * row + 3],
        )
        record = records[row]
        for field in range(WIDTH):
            record[field] = EMPTY[field]
        if kind == FLOAT32:
            _add_tensor(record, numba.carray(start, size, np.float32), width)
        elif kind == BFLOAT16:
            _add_tensor(record, numba.carray(start, size, np.uint16), width)
        elif kind == FLOAT16:
            _add_tensor(record, numba.carray(start, size, np.int16), width)
        else:
            _add_tensor(record, numba.carray(start, size, np.float64), width)
    return records
