"""Seeded tensors that strain a device kernel, and their comparison with float64. Any device will do."""

import math
import random

import torch

from tests.support.expect import assert_row, describe
from tests.support.processes import eventually
from trainvitals.kernels.reading import Transfer
from trainvitals.protocol import summary

DTYPES = ("float32", "bfloat16", "float16")
TOLERANCE = 2e-5


def _with(values, share, *specials):
    for special in specials:
        values[torch.randint(len(values), (math.ceil(share * len(values)),))] = special
    return values


# Each turns standard normal values into something else, given the limits of the dtype.
TYPICAL = {
    "normal": lambda x, _: x,
    "relu": lambda x, _: x.relu(),
    "narrow": lambda x, limits: 1 + x * max(1e-3, limits.eps),
    "second_moment": lambda x, limits: (2 * x).exp() * limits.tiny**0.4,
    "constant": lambda x, _: torch.full_like(x, 0.1),
    "zeros": lambda x, _: x * 0,
    "tiny": lambda x, limits: x * limits.tiny**0.66,
    "huge": lambda x, limits: x * limits.max**0.66,
}
KINDS = TYPICAL | {
    "extreme": lambda x, limits: x.tanh() * limits.max,
    "outlier": lambda x, limits: _with(x * limits.tiny**0.66, 1e-9, limits.max / 2),
    "lone_speck": lambda x, limits: _with(x * 0, 1e-9, -limits.tiny * 4),
    "first_apart": lambda x, _: torch.cat([x[:1] * 0 + 9, 1 + x[1:] / 1000]),
    "some_nonfinite": lambda x, _: _with(1 + x / 100, 1e-3, math.nan, math.inf, -math.inf),
    "mostly_nonfinite": lambda x, limits: _with(x * limits.max**0.66, 4, math.inf),
    "all_nan": lambda x, _: x * math.nan,
}


def make(kind, shape, dtype, device, offset=0):
    """A view into a larger buffer whose other elements would show if they were read."""
    dtype, size = getattr(torch, dtype), math.prod(shape)
    buffer = torch.full((offset + size + 16,), 777.0, dtype=dtype)
    buffer[offset : offset + size] = KINDS[kind](torch.randn(size, dtype=torch.float64), torch.finfo(dtype))
    return buffer.to(device)[offset : offset + size].view(shape)


def rows_of(reading):
    transfer = Transfer([reading])
    eventually(transfer.arrived)
    transfer.finish()
    columns = summary.statistics(reading.value)
    return [
        {name: None if math.isnan(values[row]) else values[row] for name, values in columns.items()}
        for row in range(len(reading.value))
    ]


def check(summarise, tensors, by_token=False, label=""):
    for index, (row, tensor) in enumerate(zip(rows_of(summarise(tensors, by_token)), tensors, strict=True)):
        expected = describe(tensor.cpu(), by_token=by_token)
        assert_row(row, expected, TOLERANCE, (label, index, tensor.shape))
        assert (row["min"], row["max"]) == (expected["min"], expected["max"])


def check_lists(summarise, dtype, device, seed, largest):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    sizes = [1, 7, 8, 9, 4096, 16384, 16385, *(draw.randint(1, largest) for _ in range(len(KINDS) - 7))]
    draw.shuffle(sizes)
    tensors = [
        make(kind, (size,), dtype, device, draw.randrange(9)) for kind, size in zip(KINDS, sizes, strict=True)
    ]
    tensors.append(make("normal", (3, 5, 7, 2), dtype, device).contiguous(memory_format=torch.channels_last))
    check(summarise, tensors, label=seed)
    check(summarise, [make("relu", (largest,), dtype, device, draw.randrange(9))], label=seed)


def check_activations(summarise, dtype, device, seed, largest):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    widths = [1, 3, 8, 13, 64, 255, 256, 768, 1001, 2048, 4100, 16384, 20011]
    draw.shuffle(widths)
    for kind in KINDS:
        width = widths.pop() if widths else draw.randint(1, 600)
        tokens = draw.randint(1, max(2, min(largest // width, largest // 100)))
        offset = draw.choice([0, draw.randrange(9)])
        check(summarise, [make(kind, (tokens, width), dtype, device, offset)], True, (seed, kind))
    check(summarise, [make("normal", (3, 5, 24), dtype, device).transpose(0, 1)], True, "transposed")
