"""Counts of elements by value, and entropies, in plain torch operations and without a host read."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from trainvitals import devices
from trainvitals.kernels.pieces import at_least_single, pieces
from trainvitals.protocol.selection import Bins


def near_zero(tensor: Tensor, threshold: Tensor | float) -> Tensor:
    counts = [(at_least_single(piece).abs() <= threshold).sum() for (piece,) in pieces([tensor])]
    return torch.stack(counts).sum()


def histogram(parts: Iterable[Tensor], bins: Bins, scale: Tensor | float = 1.0) -> Tensor:
    """The counts below the range, in each bin, above it, and not finite, of `parts` over `scale`."""
    per_unit = bins.bins / (bins.high - bins.low)
    # Adding a large offset before rounding down would put -1e-9 in the bin that begins at 0.
    first = round(bins.low * per_unit, 9)
    whole = math.floor(first)
    counts = []
    for (piece,) in (piece for part in parts for piece in pieces([part])):
        values = (at_least_single(piece) / scale).reshape(-1)
        index = (values * per_unit).sub_(first - whole).floor_().sub_(whole - 1).clamp_(1, bins.bins)
        index.masked_fill_(values < bins.low, 0).masked_fill_(values > bins.high, bins.bins + 1)
        index.masked_fill_(~values.isfinite(), bins.bins + 2)
        counts.append(devices.tally(index.long(), bins.bins + 3))
    return torch.stack(counts).sum(0)


def entropies_of(shares: Tensor) -> Tensor:
    """Over the last dimension. Ascend has a kernel for xlogy, but none known for special.entr."""
    return -torch.xlogy(shares, shares).sum(-1)
