"""Ways of reading part of a tensor, so that temporaries stay small."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trainvitals import devices


def pieces(tensors: Sequence[Tensor], width: int = 0) -> Iterator[Sequence[Tensor]]:
    """Matching views of tensors of one shape, each a batch at most. No token of `width` is cut in two."""
    first, limit = tensors[0], devices.batch_elements(tensors[0].device)
    if first.numel() <= limit:
        yield tensors
    elif all(tensor.is_contiguous() for tensor in tensors):
        yield from zip(*(it.view(-1).split(limit - limit % (width or 1)) for it in tensors), strict=True)
    elif (per_slice := first.numel() // first.shape[0]) <= limit:
        yield from zip(*(tensor.split(limit // per_slice) for tensor in tensors), strict=True)
    else:
        for inner in zip(*(tensor.unbind() for tensor in tensors), strict=True):
            yield from pieces(inner, width)


def at_least_single(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def stride_for(length: int, limit: int) -> int:
    """The least stride that picks at most `limit` of `length`, and keeps to no one column of any shape."""
    return next(it for it in itertools.count(max(-(-length // limit), 1)) if math.gcd(it, length) == 1)


def spread_rows(rows: Tensor, count: int) -> Tensor:
    """`count` rows at a stride that keeps to no one position of a batch's sequences."""
    length = len(rows)
    if length <= count:
        return rows
    stride = next(it for it in range(length // count, 0, -1) if math.gcd(it, length) == 1)
    start = (length - 1 - stride * (count - 1)) // 2
    return rows[start : start + stride * count : stride]
