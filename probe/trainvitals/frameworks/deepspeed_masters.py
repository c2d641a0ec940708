"""Where each of DeepSpeed's optimizers keeps a rank's part of the master weights and their gradients."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from trainvitals.frameworks.regrouped import Groups
from trainvitals.layouts.holding import Holding


class _Piece(NamedTuple):
    """Where a rank keeps its elements of one parameter."""

    master: Tensor
    start: int
    length: int
    # Given DeepSpeed's optimizer. The result may end in padding.
    gradient: Callable[[Any], Tensor | None]
    group: Any = None


def refine(reference: Callable[[], Any], pieces: dict[int, _Piece], holding: Holding) -> Holding:
    outer, parameter = reference(), holding.tensor
    if outer is None or not is_known(outer):
        return replace(holding, silent=True)
    if not pieces:
        pieces.update(_LOCATORS[type(outer).__name__](outer))
    piece = pieces.get(id(parameter))
    if piece is None:
        return _frozen(holding)

    def gradient() -> Tensor | None:
        if not piece.length:
            return piece.master.detach().view(-1)[:0]
        found = None if (outer := reference()) is None else piece.gradient(outer)
        return None if found is None else found.detach().reshape(-1)[: piece.length]

    span = (piece.start, piece.start + piece.length)
    holding = replace(holding, tensor=piece.master, span=span, gradient=gradient, reduced=False)
    if piece.group is not None:
        holding.split(piece.group.rank(), piece.group.size())
    return holding


def _frozen(holding: Holding) -> Holding:
    parameter: Any = holding.tensor
    if not hasattr(parameter, "ds_tensor"):
        return holding
    group, part = parameter.ds_process_group, parameter.ds_tensor
    holding = replace(holding, tensor=part, span=(0, _unpadded(parameter, group)))
    holding.split(group.rank(), group.size())
    # An offloaded or quantised partition holds something other than the values.
    holding.silent = part.numel() != part.ds_numel or hasattr(part, "ds_quant_scale")
    return holding


def _stage1_and_2(outer: Any) -> Iterator[tuple[int, _Piece]]:
    """A group's parameters, laid end to end, are cut into one run per rank.

    Their `_hp_mapping` would be simpler to read, but is wrong with round_robin_gradients.
    """
    for index, master in enumerate(outer.single_partition_of_fp32_groups):
        group = outer.real_dp_process_group[index]
        held = set(map(id, outer.params_in_partition[index]))
        starts = outer.grad_partition_insertion_offset[index][group.rank()]
        skipped = outer.grad_start_offset[index][group.rank()]
        positions: dict[int, int] = {}
        for parameter in outer.bit16_groups[index]:
            key, start, length = outer.get_param_id(parameter), 0, 0
            if id(parameter) in held:
                start = int(starts[key])
                length = min(parameter.numel() - int(skipped[key]), master.numel() - start)
            gradient = partial(_partition_gradient, index, start, positions)
            yield id(parameter), _Piece(master, start, length, gradient, group)


def _partition_gradient(index: int, start: int, positions: dict[int, int], outer: Any) -> Any:
    if outer.cpu_offload:
        return outer.single_partition_of_fp32_groups[index].grad[start:]
    # They add up to the rank's run, padding included.
    fragments = outer.averaged_gradients.get(index)
    if fragments and not positions:
        starts = accumulate((fragment.numel() for fragment in fragments), initial=0)
        positions.update((offset, position) for position, offset in enumerate(starts))
    return fragments[positions[start]] if fragments else None


def _bf16(outer: Any) -> Iterator[tuple[int, _Piece]]:
    for index, master in enumerate(outer.fp32_groups_flat_partition):
        for parameter in outer.bf16_groups[index]:
            held = getattr(parameter._hp_mapping, "hp_fragment_address", None)
            start, length = (0, 0) if held is None else (held.start, held.numel)
            gradient = partial(_bf16_gradient, index, start)
            yield id(parameter), _Piece(master, start, length, gradient, outer.real_dp_process_group[index])


def _bf16_gradient(index: int, start: int, outer: Any) -> Any:
    return outer.fp32_groups_gradient_flat_partition[index][start:]


def _stage3(outer: Any) -> Iterator[tuple[int, _Piece]]:
    """Stage 3 cuts every parameter into equal parts, padding the last."""
    for index, parameters in enumerate(outer.fp16_groups):
        start, master = 0, outer.fp32_partitioned_groups_flat[index]
        for position, parameter in enumerate(parameters):
            group = parameter.ds_process_group
            gradient = partial(_stage3_gradient, index, position, start)
            yield id(parameter), _Piece(master, start, _unpadded(parameter, group), gradient, group)
            start += parameter.partition_numel()


def _stage3_gradient(index: int, position: int, start: int, outer: Any) -> Any:
    if outer.offload_optimizer:
        return outer.fp32_partitioned_groups_flat[index].grad[start:]
    gradients = outer.averaged_gradients.get(index)
    return gradients[position] if gradients else None


def stage3_groups(reference: Callable[[], Any], inner: Any) -> Groups:
    """Outside its step, stage 3 leaves the real optimizer's groups empty."""
    groups: Groups = [group | {"params": []} for group in inner.param_groups]
    if (outer := reference()) is not None:
        for index, master in enumerate(outer.fp32_partitioned_groups_flat):
            groups[outer.sub_group_to_group_id[index]]["params"].append(master)
    return groups


def _unpadded(parameter: Any, group: Any) -> int:
    size = parameter.ds_tensor.ds_numel
    return int(min(max(parameter.ds_numel - group.rank() * size, 0), size))


def _flattened(outer: Any) -> Iterator[tuple[int, _Piece]]:
    for parameters, master in zip(outer.fp16_groups, outer.fp32_groups_flat, strict=True):
        start = 0
        for parameter in parameters:
            yield id(parameter), _Piece(master, start, parameter.numel(), _own_gradient(parameter))
            start += parameter.numel()


def _copied(outer: Any) -> Iterator[tuple[int, _Piece]]:
    for parameters, masters in zip(outer.fp16_groups, outer.fp32_groups, strict=True):
        for parameter, master in zip(parameters, masters, strict=True):
            yield id(parameter), _Piece(master, 0, parameter.numel(), _own_gradient(parameter))


def _own_gradient(parameter: Tensor) -> Callable[[Any], Tensor | None]:
    reference = weakref.ref(parameter)
    return lambda _: getattr(reference(), "grad", None)


# By exact class: ZenFlow, SuperOffload and other subclasses move gradients elsewhere.
_LOCATORS: dict[str, Callable[[Any], Iterator[tuple[int, _Piece]]]] = {
    "DeepSpeedZeroOptimizer": _stage1_and_2,
    "BF16_Optimizer": _bf16,
    "DeepSpeedZeroOptimizer_Stage3": _stage3,
    "FP16_Optimizer": _flattened,
    "FP16_UnfusedOptimizer": _copied,
}


def is_known(outer: Any) -> bool:
    """Swapping to NVMe empties the tensors, and DeepSpeed's Muon overwrites gradients with updates."""
    rewrites = "muon" in type(outer.optimizer).__name__.lower()
    return type(outer).__name__ in _LOCATORS and not (rewrites or getattr(outer, "swap_optimizer", False))


def is_stage3(outer: Any) -> bool:
    return type(outer).__name__ == "DeepSpeedZeroOptimizer_Stage3"
