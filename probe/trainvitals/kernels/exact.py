"""Reads a tensor on the host, a piece at a time, for its exact bits. This waits for the device."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainvitals.protocol import digests
from trainvitals.protocol.summary import Indices

_PIECE = 1 << 18
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Exact(NamedTuple):
    elements: int
    nonfinite: int
    total: float
    squares: float
    low: float
    high: float
    sha256: bytes
    digest: int


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous()


def bits_of(host: Tensor) -> NDArray[Any]:
    return host.view(_INTEGERS[host.element_size()]).numpy()


def read(host: Tensor, whole_shape: Sequence[int], places: Sequence[Indices] | None) -> Exact:
    """`places` are the indices, along each dimension of the whole, that `host` holds. None is from 0 on."""
    flat, sha, digest = host.view(-1), hashlib.sha256(), 0
    finite_count, total, squares, low, high = 0, 0.0, 0.0, math.inf, -math.inf
    strides = [math.prod(whole_shape[dim + 1 :]) for dim in range(len(whole_shape))]
    weights = [digests.powers(*pair) for pair in zip(places or (), strides, strict=False)]
    in_order = digests.powers(np.arange(min(len(flat), _PIECE)))
    for start in range(0, len(flat), _PIECE):
        piece = flat[start : start + _PIECE]
        bits, values = bits_of(piece), piece.double().numpy()
        sha.update(bits.data)
        terms = digests.mixed(bits)
        if weights:
            where = np.unravel_index(np.arange(start, start + len(piece)), host.shape)
            for along, index in zip(weights, where, strict=True):
                terms *= along[index]
            digest += int(terms.sum())
        else:
            digest += int((terms * in_order[: len(piece)]).sum()) * digests.power(start)
        finite = values[np.isfinite(values)]
        finite_count += len(finite)
        total, squares = total + float(finite.sum()), squares + float(np.square(finite).sum())
        low, high = min(low, float(finite.min(initial=low))), max(high, float(finite.max(initial=high)))
    return Exact(
        len(flat), len(flat) - finite_count, total, squares, low, high, sha.digest(), digest % digests.MODULUS
    )
