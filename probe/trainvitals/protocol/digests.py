"""A 64-bit digest of elements at known places, which adds up over any way of cutting a tensor.

It is the sum of mixed(bits) x BASE**index, wrapping. Any one changed bit changes it. It tells
accidents apart, and is no defence against someone who wants two tensors to agree.
"""

import hashlib
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Words: TypeAlias = NDArray[np.uint64]

MODULUS = 1 << 64
_BASE = 0x9E3779B97F4A7C15
_MULTIPLIERS = (0xD1342543DE82EF95, 0xAF251AF3B0F025B5)


def mixed(words: NDArray[Any]) -> Words:
    """One to one, and not linear, so that changes to several elements do not cancel."""
    result = words.astype(np.uint64) + np.uint64(1)
    for multiplier in _MULTIPLIERS:
        result *= np.uint64(multiplier)
        result ^= result >> np.uint64(31)
    return result


def power(exponent: int) -> int:
    """What moves a digest that many places along."""
    return pow(_BASE, exponent, MODULUS)


def powers(indices: NDArray[np.int64], stride: int = 1) -> Words:
    """`power(index * stride)` for each index."""
    table = np.full(int(indices.max(initial=0)) + 1, power(stride), np.uint64)
    table[0] = 1
    return np.cumprod(table)[indices]


def of_text(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], "little")


def sample_terms(fields: dict[str, Words]) -> Words:
    """Joins each sample's fields, given their rows' digests. A field of one row goes with every sample."""
    terms = [mixed(rows + np.uint64(of_text(name))) for name, rows in fields.items()]
    return np.sum(np.broadcast_arrays(*terms), axis=0, dtype=np.uint64)  # type: ignore[no-any-return]
