"""The `inputs` signal: a hash of what a forward is fed, by which the daemon finds ranks with one batch."""

import itertools
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from trainvitals.boundary import guarded
from trainvitals.kernels.bits import words
from trainvitals.kernels.pieces import stride_for
from trainvitals.kernels.reading import Array, Reading
from trainvitals.kernels.summarise import is_readable
from trainvitals.layouts import dtensor
from trainvitals.signals.nested import tensors_in

SIGNAL = "inputs"
_MAX_TENSORS = 8
_MAX_ELEMENTS = 1 << 14
# Fewer than this can be equal by chance.
_MIN_ELEMENTS = 8


@guarded(SIGNAL)
def fingerprint(inputs: Sequence[object]) -> Reading | None:
    found = map(dtensor.local, itertools.islice(tensors_in(inputs), _MAX_TENSORS))
    tensors = [it for it in found if it.numel() and is_readable(it)]
    sizes = [tensor.numel() for tensor in tensors]
    if sum(sizes) < _MIN_ELEMENTS:
        return None
    return Reading.later(list(map(_weighted_sum, tensors)), partial(_mixed, sizes))


def _weighted_sum(tensor: Tensor) -> Tensor:
    # Flattening an expanded mask would copy all of it.
    while not tensor.is_contiguous() and tensor.dim() > 1 and tensor.numel() > 16 * _MAX_ELEMENTS:
        tensor = tensor[-1]
    sample = tensor.detach().reshape(-1)[:: stride_for(tensor.numel(), _MAX_ELEMENTS)]
    values = words(sample.contiguous()) if sample.is_floating_point() or sample.is_complex() else sample
    values = values[:_MAX_ELEMENTS].long()
    return (values * _weights(values.device)[: len(values)]).sum(0, keepdim=True)


@lru_cache(maxsize=16)
def _weights(device: torch.device) -> Tensor:
    """Scattered below 2**31 without a generator, so that the sum depends on the order."""
    index = torch.arange(1, _MAX_ELEMENTS + 1, device=device)
    return (index * index * 2654435761 % 2147483647).square_() % 2147483647


def _mixed(sizes: list[int], sums: list[Array]) -> Array:
    """Python hashes integers alike in every process."""
    return np.array([hash((*sizes, *(int(total[0]) for total in sums)))])
