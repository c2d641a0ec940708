"""DTensor: FSDP2, HSDP, and tensor, sequence and expert parallelism."""

import re
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from trainvitals import private
from trainvitals.protocol.summary import Indices

# Mesh dimensions that are named like this spread samples, or parts of them, not one sample's features.
_DATA_DIMENSION = re.compile(r"(^|_)(e?f?s?dp|ep|cp|data|expert|context|replicate|shard)", re.IGNORECASE)


class Share(NamedTuple):
    """A rank's share of a DTensor: one of `terms` that add up to one of `shards`."""

    shard: int = 0
    shards: int = 1
    term: int = 0
    terms: int = 1
    # How the terms combine: "sum", "avg", "norm2" or something else.
    reduction: str = "sum"
    splits_last_dimension: bool = False


WHOLE = Share()
PLAIN_TYPES = (Tensor, Parameter)


def is_dtensor(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, getattr(module, "DTensor", ()))


def local(tensor: Tensor) -> Tensor:
    """The plain tensor on this rank. to_local() would go through autograd, and can hang on Ascend."""
    if type(tensor) in PLAIN_TYPES:
        return tensor
    return private.finished_collective(getattr(tensor, "_local_tensor", tensor))


def placements(tensor: Tensor) -> object:
    spec = getattr(tensor, "_spec", None)
    return spec and spec.placements


def share_of(tensor: Any) -> Share:
    if type(tensor) in PLAIN_TYPES or not is_dtensor(tensor):
        return WHOLE
    mesh = tensor.device_mesh
    share = WHOLE
    for placement, index, size in zip(
        tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=False
    ):
        if size == 1 or placement.is_replicate():
            continue
        if placement.is_partial():
            reduction = (
                f"norm{placement.norm_type:g}" if hasattr(placement, "norm_type") else placement.reduce_op
            )
            if share.terms > 1 and reduction != share.reduction:
                reduction = "mixed"
            share = share._replace(
                term=share.term * size + index, terms=share.terms * size, reduction=reduction
            )
        else:
            last = share.splits_last_dimension or placement.dim % tensor.dim() == tensor.dim() - 1
            share = share._replace(
                shard=share.shard * size + index, shards=share.shards * size, splits_last_dimension=last
            )
    return share


def in_order(tensor: Any) -> bool:
    """Whether it is cut at most once, along its first dimension."""
    if not is_dtensor(tensor):
        return True
    cuts = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return [getattr(cut, "dim", None) for cut, size in cuts if size > 1 and not cut.is_replicate()] in (
        [],
        [0],
    )


def places(tensor: Any) -> list[Indices] | None:
    """Along each dimension, this rank's indices in the whole. torch cuts them as it cut the tensor."""
    mesh, indices = tensor.device_mesh, [torch.arange(side, device="cpu") for side in tensor.shape]
    for placement, index, size in zip(tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True):
        if size > 1 and not placement.is_replicate():
            dim = placement.dim % tensor.dim()
            along = indices[dim].view([-1 if at == dim else 1 for at in range(tensor.dim())])
            indices[dim] = placement._split_tensor(along, size, with_padding=False)[0][index].reshape(-1)
    fits = [len(along) for along in indices] == list(local(tensor).shape)
    return [along.numpy() for along in indices] if fits else None


def describe(tensor: Any) -> str:
    names = tensor.device_mesh.mesh_dim_names or ("",) * tensor.device_mesh.ndim
    parts = zip(tensor.placements, tensor.device_mesh.shape, names, strict=True)
    return ", ".join(f"{placement!r} over {size} {name}".strip() for placement, size, name in parts)[:256]


def mesh_size(tensor: Any) -> int:
    return int(tensor.device_mesh.size()) if is_dtensor(tensor) else 1


def tensor_parallel_ranks(parameter: Any, data_dimensions: int) -> set[int]:
    """The ranks that this parameter shows to be fed the same samples as this one.

    FSDP2 puts its `data_dimensions` first. Experts, stacked in a third dimension, prove nothing.
    """
    if not is_dtensor(parameter) or parameter.dim() > 2 or parameter.device_mesh.get_coordinate() is None:
        return set()
    mesh = parameter.device_mesh
    names = mesh.mesh_dim_names or ("",) * mesh.ndim
    position: list[Any] = list(mesh.get_coordinate())
    for index in range(data_dimensions, mesh.ndim):
        if not (parameter.placements[index].is_replicate() or _DATA_DIMENSION.search(names[index])):
            position[index] = slice(None)
    return set(mesh.mesh[tuple(position)].flatten().tolist())
