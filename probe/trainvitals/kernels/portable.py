"""Summaries from plain torch operations: the path for Ascend and any other device.

Tensors are cut into pieces, and pieces of one shape are stacked so that one set of operations
reduces them all. No float64 is made, no value is read by the host, and temporaries are bounded.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from trainvitals import devices
from trainvitals.kernels.chunks import Chunks
from trainvitals.kernels.pieces import pieces

_EXPONENT_BITS = {torch.float32: (torch.int32, 0xFF << 23), torch.float64: (torch.int64, 0x7FF << 52)}


@torch.no_grad()
def reduce(tensors: Sequence[tuple[int, Tensor]], by_token: bool, chunks: Chunks) -> None:
    """Adds the chunks of each (row, dense tensor) to `chunks`."""
    alike = defaultdict(list)
    for row, tensor in tensors:
        limit = devices.batch_elements(tensor.device)
        width = tensor.shape[-1] if by_token and tensor.shape[-1] <= limit else 0
        for (piece,) in pieces([tensor], width):
            alike[piece.shape, piece.dtype, piece.device, width].append((row, piece))
    for (shape, _, device, width), members in alike.items():
        size = shape.numel()
        per_batch = devices.batch_elements(device) // size
        for start in range(0, len(members), per_batch):
            rows, group = zip(*members[start : start + per_batch], strict=True)
            batch = torch.stack(group) if len(group) > 1 else group[0]
            chunks.add(_reduce_rows(batch.reshape(len(group), size), width), rows, size, width)


def _reduce_rows(values: Tensor, width: int) -> Tensor:
    if values.is_complex():
        values = values.abs()
    if values.dtype != torch.float64:
        values = values.float()
    limits = torch.finfo(values.dtype)

    # Two temporaries serve every step. Comparisons write floats: summing booleans would copy to int64.
    work = values.nan_to_num(limits.max, limits.max, limits.max)
    low = work.amin(1)
    high = torch.nan_to_num(values, limits.min, limits.min, limits.min, out=work).amax(1)
    clean = values.nan_to_num(0.0, 0.0, 0.0)
    zeros = torch.eq(values, 0, out=work).sum(1)

    # Dividing by a power of two is exact, and keeps squares of 1e-25 or 1e25 in range.
    integer, exponent = _EXPONENT_BITS[values.dtype]
    largest = torch.maximum(high, -low).clamp_(min=limits.tiny)
    scale = (largest.view(integer) & exponent).view(values.dtype)
    is_finite = torch.eq(clean, values, out=work)
    finite = is_finite.sum(1)
    clean.div_(scale[:, None])
    centre = clean.sum(1) / finite.clamp(min=1)
    deviations = torch.addcmul(clean, is_finite, centre[:, None], value=-1, out=work)
    residual = deviations.sum(1)
    squares = deviations.mul_(deviations).sum(1)
    magnitudes = clean.abs_().sum(1)
    if width:
        token_norms = clean.mul_(clean).view(len(clean), -1, width).sum(2).sqrt_().sum(1)
    else:
        token_norms = torch.full_like(low, math.nan)
    return torch.stack(
        [finite, zeros, low, high, scale, centre, residual, squares, magnitudes, token_norms], 1
    )
