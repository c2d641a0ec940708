"""Cuts tensors into chunks and launches the Triton kernel on them, without waiting for the device."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from trainvitals.kernels import fused_cuda_kernel
from trainvitals.kernels.chunks import COLUMNS, MAX_ELEMENTS, Chunks
from trainvitals.protocol.summary import Indices

_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# 512 programs keep 4 MB of loads in flight, which covers an H100's latency; more would only add rows.
_PROGRAMS_PER_TENSOR = 512
# A list's chunks are uneven, and several waves of them even that out.
_PROGRAMS_PER_LIST = 4096
_FLAT_GRAIN = 8192
# Four programs then share a multiprocessor, so that all of a tensor's run at once.
OPTIONS = {"grid": (1,), "num_warps": 4, "maxnreg": 128}


class Launcher:
    """One compiled form of the kernel. It serves every address and size."""

    def __init__(self, device: torch.device, dtype: torch.dtype, listed: bool, lanes: int) -> None:
        self._device, self._item_bytes, self._listed = device, dtype.itemsize, listed
        self._index = -1 if device.index is None else device.index
        self._tile_tokens = fused_cuda_kernel.LOADS.value // lanes if lanes else 0
        self._constants = (_TYPES[dtype], listed, lanes)
        with torch.cuda.device(self._index):
            self.compiled = fused_cuda_kernel.summarise.warmup(0, 0, 0, 0, 0, *self._constants, **OPTIONS)
        # The compiled kernel skips Triton's binding of arguments on each call. Its interpreter has none.
        self._kernel: Any = fused_cuda_kernel.summarise if self.compiled is None else self.compiled

    def __call__(self, tensors: Sequence[tuple[int, Tensor]], chunks: Chunks) -> None:
        """Adds the chunks of each (row, gapless tensor that is not empty) to `chunks`."""
        if self._listed:
            spans = tuple([(row, tensor.data_ptr(), tensor.numel()) for row, tensor in tensors])
            stream = torch.get_device_module(self._device).current_stream(self._device)
            table, rows, sizes = _table(spans, self._item_bytes, self._device, stream)
            chunks.add(self._launch(len(rows), table.data_ptr(), 0, 0, 0), rows, sizes, 0)
            return
        for row, tensor in tensors:
            size, width = tensor.numel(), tensor.shape[-1] if self._tile_tokens else 0
            chunk, rows, sizes = _cut(row, size, width, self._tile_tokens)
            chunks.add(self._launch(len(rows), tensor.data_ptr(), size, chunk, width), rows, sizes, width)

    def _launch(self, programs: int, source: int, size: int, chunk: int, width: int) -> Tensor:
        results = torch.empty(programs * COLUMNS, dtype=torch.float32, device=self._device)
        # Triton launches on the current device, in its current stream.
        with torch.cuda.device(self._index):
            self._kernel[programs, 1, 1](source, results.data_ptr(), size, chunk, width, *self._constants)
        return results


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Torch keeps the pinned block from reuse until the copy is done."""
    return values.pin_memory().to(device, non_blocking=True)


def _chunk_size(size: int, programs: int, grain: int) -> int:
    return min(-(-size // (programs * grain)), MAX_ELEMENTS // grain) * grain


@functools.lru_cache(maxsize=128)
def _cut(row: int, size: int, width: int, tile_tokens: int) -> tuple[int, Indices, Indices]:
    """The size of a full chunk, and each chunk's row and size."""
    chunk = _chunk_size(size, _PROGRAMS_PER_TENSOR, width * tile_tokens if width else _FLAT_GRAIN)
    sizes = np.minimum(size - np.arange(0, size, chunk), chunk)
    return chunk, np.full(len(sizes), row), sizes


# A table is kept per stream, since only its own stream is sure to see it arrive and not see it freed.
@functools.lru_cache(maxsize=16)
def _table(
    spans: tuple[tuple[int, int, int], ...], item_bytes: int, device: torch.device, _stream: object
) -> tuple[Tensor, Indices, Indices]:
    """Each chunk's address and size on the device, and its row and size on the host."""
    rows, addresses, totals = np.array(spans, dtype=np.int64).T
    chunk = _chunk_size(int(totals.sum()), _PROGRAMS_PER_LIST, 2 * _FLAT_GRAIN)
    counts = -(-totals // chunk)
    owners = np.repeat(np.arange(len(spans)), counts)
    starts = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * chunk
    sizes = np.minimum(totals[owners] - starts, chunk)
    table = np.stack([addresses[owners] + starts * item_bytes, sizes], axis=1)
    return upload(torch.from_numpy(table), device), rows[owners], sizes
