"""Chooses a kernel for each tensor."""

import importlib.util
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trainvitals import notices, private
from trainvitals.boundary import guarded
from trainvitals.kernels import fused_cuda, portable
from trainvitals.kernels.chunks import Chunks
from trainvitals.kernels.kinds import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from trainvitals.kernels.reading import Array, Reading
from trainvitals.layouts import dtensor
from trainvitals.layouts.dtensor import PLAIN_TYPES
from trainvitals.protocol import summary
from trainvitals.protocol.summary import Floats, Indices

_FUSED_KINDS = {
    torch.float32: FLOAT32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.float64: FLOAT64,
}


class Summariser:
    def __init__(self, fused: bool) -> None:
        self._fused = fused
        self._cuda = fused_cuda.FusedCuda()

    def __call__(self, tensors: Sequence[Tensor | None], by_token: bool = False) -> Reading:
        """A record per tensor: unknown for None and for whatever cannot be read."""
        if len(tensors) == 1 and (only := tensors[0]) is not None and self._suits_cuda(only, by_token):
            return self._one_on_cuda(only, by_token)
        jobs, others = _host_jobs(tensors, by_token)
        if len(others) < len(tensors) and self._cpu_kernel:
            records = self._cpu_kernel(np.array(jobs, dtype=np.int64))
        else:
            records, others = np.empty((len(tensors), summary.WIDTH)), list(enumerate(tensors))
        return self._complete(records, others, by_token) if others else Reading(records)

    def _suits_cuda(self, tensor: Tensor, by_token: bool) -> bool:
        return tensor.is_cuda and self._fused and _is_cuda_job(tensor, by_token)

    def _one_on_cuda(self, tensor: Tensor, by_token: bool) -> Reading:
        """The short way for an activation, since the device may be waiting for its next kernel."""
        chunks = Chunks()
        if left := self._cuda.reduce([(0, tensor)], by_token, chunks):
            portable.reduce(left, by_token, chunks)
        return Reading.later(chunks.results, lambda arrays: chunks.merge(arrays)[1])

    def _complete(self, records: Floats, others: list[tuple[int, Tensor | None]], by_token: bool) -> Reading:
        dense, on_cuda, unsigned = [], [], []
        for row, tensor in others:
            if tensor is not None and self._suits_cuda(tensor, by_token):
                records[row] = summary.EMPTY
                on_cuda.append((row, tensor))
                continue
            values, implied_zeros = _dense_values(tensor)
            records[row] = summary.UNKNOWN if values is None else summary.EMPTY
            if implied_zeros:
                records[row] = 0
                records[row, [summary.COUNT, summary.ZEROS]] = implied_zeros
            if values is not None and values.numel():
                dense.append((row, values))
                if values.is_complex():
                    unsigned.append(row)
        if not (dense or on_cuda):
            return Reading(records)
        chunks = Chunks()
        portable.reduce(dense + self._cuda.reduce(on_cuda, by_token, chunks), by_token, chunks)

        def finish(arrays: list[Array]) -> Floats:
            rows, merged = chunks.merge(arrays)
            keys = np.concatenate([np.arange(len(records)), rows])
            _, result = summary.merge_by_key(keys, np.concatenate([records, merged]))
            result[unsigned, summary.MIN] = result[unsigned, summary.MAX] = np.nan
            return result

        return Reading.later(chunks.results, finish)

    @cached_property
    def _cpu_kernel(self) -> Callable[[Indices], Floats] | None:
        return _load_cpu_kernel() if self._fused and importlib.util.find_spec("numba") else None


@guarded("fused CPU kernel")
def _load_cpu_kernel() -> Callable[[Indices], Floats]:
    # Importing Numba adds warning filters, which are the trainer's to set.
    with warnings.catch_warnings(action="ignore"):
        from trainvitals.kernels import fused_cpu
    return fused_cpu.summarise  # type: ignore[no-any-return]


def _host_jobs(
    tensors: Sequence[Tensor | None], by_token: bool
) -> tuple[list[int], list[tuple[int, Tensor | None]]]:
    """The fused kernel's jobs, and the rows of whatever is not one gapless span of host memory.

    This runs for every tensor on every step, so the usual case calls no function of ours.
    """
    jobs: list[int] = []
    others: list[tuple[int, Tensor | None]] = []
    for tensor in tensors:
        if type(tensor) in PLAIN_TYPES and tensor is not None and tensor.is_cpu:
            try:
                kind, address = _FUSED_KINDS[tensor.dtype], tensor.data_ptr()
                # Sparse and transformed tensors have raised by now. Freed storage leaves only the offset.
                backed = address > 8 * tensor.storage_offset() and not tensor.is_neg()
                if backed and (tensor.is_contiguous() or (not by_token and is_gapless(tensor))):
                    jobs += (address, tensor.numel(), kind, tensor.shape[-1] if by_token else 0)
                    continue
            except (KeyError, RuntimeError):
                pass
        others.append((len(jobs) // 4, tensor))
        jobs += (0, 0, 0, 0)
    return jobs, others


def _is_cuda_job(tensor: Tensor, by_token: bool) -> bool:
    """Whether the elements are one gapless span of memory, in which any tokens lie whole."""
    if tensor.dtype not in fused_cuda.DTYPES or type(tensor) not in PLAIN_TYPES or not _is_dense(tensor):
        return False
    if not tensor.is_contiguous() and ((by_token and tensor.stride(-1) != 1) or not is_gapless(tensor)):
        return False
    return tensor.numel() > 0 and not tensor.is_neg() and _has_memory(tensor)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or private.is_transformed(tensor))


def is_gapless(tensor: Tensor) -> bool:
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _has_memory(tensor: Tensor) -> bool:
    """FSDP and offloading free a storage and leave its tensors in place."""
    return tensor.untyped_storage().nbytes() > 0 and tensor.data_ptr() != 0


def real_values(tensor: Tensor | None) -> Tensor | None:
    """This rank's elements, if torch's own operations can read them as floats."""
    local = None if tensor is None else dtensor.local(tensor)
    return local.detach() if local is not None and is_real(local) else None


def with_scales(
    tensors: Sequence[Tensor | None], scale: Reading | None
) -> dict[int, tuple[Tensor, Tensor | float]]:
    """By position: the real values, and the loss scale where an operation on them can use it."""
    readable = ((at, it) for at, it in enumerate(map(real_values, tensors)) if it is not None)
    scaled = ((at, it, scale.operand_beside(it) if scale else 1.0) for at, it in readable)
    return {at: (values, factor) for at, values, factor in scaled if factor is not None}


def is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.is_sparse and _dense_values(tensor)[0] is not None


def is_readable(tensor: Tensor) -> bool:
    """Whether torch's own operations can read its elements."""
    if not _is_dense(tensor) or tensor.is_quantized or private.is_fake(tensor):
        return False
    if private.has_own_dispatch(tensor):
        # An out-of-tree device may be written as a subclass; other subclasses pack or scale their values.
        return tensor.device.type not in ("cpu", "cuda")
    return not tensor.numel() or _has_memory(tensor)


def _dense_values(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """The stored elements, and how many more are zero by omission."""
    if tensor is None:
        return None, 0
    # Coalescing on an accelerator would sync.
    if tensor.is_sparse and tensor.is_cpu:
        values = tensor.detach().coalesce().values()
        return values, tensor.numel() - values.numel()
    readable = is_readable(tensor)
    if not readable:
        notices.note(
            f"cannot read a {type(tensor).__name__} of layout {tensor.layout}; its figures stay empty."
        )
    return tensor if readable else None, 0
