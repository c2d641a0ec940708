"""A tensor's bits as integers."""

import torch
from torch import Tensor

from trainvitals.kernels.pieces import pieces


def words(flat: Tensor) -> Tensor:
    """A contiguous vector's bytes, in the widest integers up to 32 bits that its elements divide into."""
    return flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))


def checksum(tensor: Tensor) -> Tensor:
    """The sum of its words, wrapping at their width. Flipping any one bit changes it."""
    parts = [tensor] if tensor.is_contiguous() else [piece.contiguous() for (piece,) in pieces([tensor])]
    # Summing into a wider type would first copy the tensor into that.
    sums = [(bits := words(part.view(-1))).sum(dtype=bits.dtype) for part in parts]
    return sums[0] if len(sums) == 1 else torch.stack(sums).sum(dtype=sums[0].dtype)
