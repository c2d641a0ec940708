"""FullyShardedDataParallel, which packs parameters into flat buffers and shards those."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module


class Packed(NamedTuple):
    owner: Module
    attribute: str
    shape: tuple[int, ...]
    # The flat parameter, or with use_orig_params the rank's flat piece of the original.
    tensor: Tensor
    span: tuple[int, int] | None
    shard: int
    shards: int
    flat: Tensor
    unsharded_span: tuple[int, int]


def packed_by(module: Module) -> Iterator[Packed]:
    handle: Any = vars(module).get("_handle")
    if handle is None or not hasattr(handle, "flat_param"):
        return
    flat = handle.flat_param
    shard, shards = (handle.rank, handle.world_size) if handle.uses_sharded_strategy else (0, 1)
    offsets = [
        offset
        for offset, is_padding in zip(handle._get_flat_param_offsets(), flat._is_padding_mask, strict=True)
        if not is_padding
    ]
    for index, (info, held) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        start = held.offset_in_shard or 0
        tensor, span = flat, (start, start + (held.numel_in_shard or 0))
        first, last = offsets[index]
        yield Packed(
            info.module,
            info.param_name,
            tuple(flat._shapes[index]),
            flat._params[index] if handle._use_orig_params else tensor,
            None if handle._use_orig_params else span,
            shard,
            shards,
            flat,
            (first, last + 1),
        )
