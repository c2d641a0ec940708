"""Megatron-Core: plain tensors marked as shards, gradients in `main_grad`, and its own backward and step."""

import re
import sys
import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainvitals import notices, private
from trainvitals.boundary import guarded
from trainvitals.hooks import patches, state
from trainvitals.hooks.backward import after_backward
from trainvitals.layouts import dtensor, survey
from trainvitals.layouts.holding import Holding
from trainvitals.layouts.world import ranks_of
from trainvitals.structure.tree import Node

PART = "megatron"
# Each rank numbers its own experts from 0, as modules or as the weights of one grouped layer.
_LOCAL_EXPERT = re.compile(
    r"(?<=\.local_experts\.)\d+|(?<=\.linear_fc\d\.weight)\d+|(?<=\.linear_fc\d\.bias)\d+"
)


class _Position(NamedTuple):
    rank: int = 0
    size: int = 1


class _Layout(NamedTuple):
    tensor: _Position
    expert: _Position
    expert_tensor: _Position
    experts: int


class _Shard(NamedTuple):
    master: Tensor
    elements: slice
    position: _Position


# By distributed optimizer and id of the model's parameter. None where other ranks have all of it.
_shards: weakref.WeakKeyDictionary[Any, dict[int, _Shard | None]] = weakref.WeakKeyDictionary()
_freed_losses = WeakIdKeyDictionary()


def install() -> None:
    for module, patch in {
        "parallel_state": _add_convention,
        "distributed.distributed_data_parallel": _patch_data_parallel,
        "pipeline_parallel.schedules": _patch_schedules,
        "optimizer.optimizer": _patch_optimizers,
        "optimizer.distrib_optimizer": _patch_distributed_optimizer,
    }.items():
        patches.once_imported(f"megatron.core.{module}", PART, patch)


def _add_convention(_module: Any) -> None:
    survey.conventions.append(_recognise)
    patches.undo.callback(survey.conventions.remove, _recognise)


def _patch_data_parallel(module: Any) -> None:
    patches.surround(module.DistributedDataParallel, "__init__", PART, after=_wrapped)


def _patch_schedules(module: Any) -> None:
    patches.surround(module, "deallocate_output_tensor", PART, before=_before_freeing)
    # With freed outputs it runs the autograd engine directly.
    patches.surround(module, "backward_step", PART, _before_backward, after_backward)


def _patch_optimizers(module: Any) -> None:
    patches.surround(module.MegatronOptimizer, "scale_loss", PART, before=_read_scale)
    patches.surround(module, "clip_grad_by_total_norm_fp32", PART, before=_clips)
    for optimizer in (module.MixedPrecisionOptimizer, module.FP32Optimizer, module.ChainedOptimizer):
        patches.surround(optimizer, "step", PART, _before_step, _after_step)


def _patch_distributed_optimizer(module: Any) -> None:
    patches.surround(module.DistributedOptimizer, "__init__", PART, after=_sharded)


def _wrapped(_: None, result: object, wrapper: Any, *_args: Any, **_kwargs: Any) -> None:
    # Its optimizer will hold master copies, which lead to no module.
    if result is not patches.FAILED:
        state.session.registry.declared(wrapper)
        if "grad_local" in state.session.panel.signals:
            notices.note("grad_local is empty under Megatron's DistributedDataParallel.")


@guarded(PART)
def _recognise(tree: Node, declared: survey.Declared) -> None:
    modules = [node.module for node in tree.walk()]
    parameters = (tensor for module in modules for tensor in private.own_parameters(module).values())
    marked = any(hasattr(item, "tensor_model_parallel") or hasattr(item, "main_grad") for item in parameters)
    if declared.refine is not None or not marked or (groups := _groups_of(modules)) is None:
        return
    tensor, pipeline, expert, expert_tensor = (
        _position(getattr(groups, name, None)) for name in ("tp", "pp", "ep", "expt_tp")
    )
    config = _first(modules, "config")
    if tensor.size > 1:
        declared.tensor_parallel = ranks_of(groups.tp)
    if pipeline.size > 1:
        declared.stage = (_first(modules, "vp_stage") or 0) * pipeline.size + pipeline.rank
        chunks = getattr(config, "virtual_pipeline_model_parallel_size", None) or 1
        declared.stage_count = pipeline.size * chunks
    experts = getattr(config, "num_moe_experts", None) or 0
    declared.refine = partial(_refine, _Layout(tensor, expert, expert_tensor, experts))


def _groups_of(modules: list[Any]) -> Any:
    """The model's own process groups, else the global ones."""
    groups = _first(modules, "pg_collection")
    if groups is None and sys.modules["megatron.core.parallel_state"].model_parallel_is_initialized():
        collection = sys.modules["megatron.core.process_groups_config"].ProcessGroupCollection
        return collection.use_mpu_process_groups()
    return groups


def _first(modules: list[Any], attribute: str) -> Any:
    return next((value for module in modules if (value := vars(module).get(attribute)) is not None), None)


def _position(group: Any) -> _Position:
    return _Position() if group is None else _Position(group.rank(), group.size())


def _refine(layout: _Layout, holding: Holding) -> Holding:
    parameter: Any = holding.tensor
    if hasattr(parameter, "__fsdp_param__"):
        notices.note(
            "Megatron-FSDP's gradients and weights stay empty; reported_grad_norm is Megatron's own."
        )
        return replace(holding, silent=True)
    is_expert = ".experts." in holding.name
    if getattr(parameter, "tensor_model_parallel", False):
        is_plain_cut = (
            getattr(parameter, "partition_stride", 1) == 1 and getattr(parameter, "partition_dim", -1) >= 0
        )
        position = layout.expert_tensor if is_expert else layout.tensor
        _split(holding, position, parameter.partition_dim if is_plain_cut else None)
    if is_expert:
        first = layout.expert.rank * layout.experts // layout.expert.size
        holding.name, numbered = _LOCAL_EXPERT.subn(lambda found: str(first + int(found[0])), holding.name)
        if not numbered:
            _split(holding, layout.expert, None)
    # The last stage's copy of the embedding.
    holding.silent = getattr(parameter, "shared", False)
    if not hasattr(parameter, "main_grad") or dtensor.is_dtensor(parameter):
        return holding
    holding = replace(holding, reduced=False, gradient=lambda: parameter.main_grad)
    for shards in _shards.values():
        if (shard := shards.get(id(parameter))) is not None:
            holding.split(*shard.position)
            gradient = partial(_shard_gradient, parameter, shard.elements)
            return replace(holding, tensor=shard.master, gradient=gradient)
        if id(parameter) in shards:
            return replace(holding, silent=True)
    return replace(holding, tensor=getattr(parameter, "main_param", parameter))


def _split(holding: Holding, position: _Position, dimension: int | None) -> None:
    holding.split(*position)
    holding.enlarge(position.size, dimension)


def _shard_gradient(parameter: Any, elements: slice) -> Any:
    # After the reduce-scatter, the rest of main_grad is still this rank's own.
    return parameter.main_grad.view(-1)[elements]


def _sharded(_: None, result: object, optimizer: Any, *_args: Any, **_kwargs: Any) -> None:
    if result is patches.FAILED or not hasattr(optimizer, "model_param_gbuf_map"):
        return
    shards = _shards[optimizer] = {id(item): None for buffer in optimizer.buffers for item in buffer.params}
    given = {id(tensor) for tensor in optimizer.get_parameters()}
    position = _position(optimizer.data_parallel_group)
    for parameter_groups, master_groups in (
        (optimizer.model_fp32_groups, optimizer.shard_fp32_groups),
        (optimizer.model_float16_groups, optimizer.shard_fp32_from_float16_groups),
        # A precision-aware optimizer keeps its master weights to itself.
        (optimizer.model_float16_groups, optimizer.shard_float16_groups),
    ):
        for parameters, masters in zip(parameter_groups, master_groups, strict=True):
            for parameter, master in zip(parameters, masters, strict=True):
                if id(master) in given:
                    held = optimizer._get_model_param_range_map(parameter)["param"]
                    shards[id(parameter)] = _Shard(master, slice(held.start, held.end), position)
    state.session.registry.stale = True


def _before_freeing(out: object, deallocate_pipeline_outputs: bool = False) -> None:
    # On the last stage the freed output is the loss, and backward is given uninitialised memory.
    if deallocate_pipeline_outputs and isinstance(out, Tensor) and out.numel() == 1:
        _freed_losses[out] = out.detach()


def _before_backward(_inputs: object, outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> bool | None:
    output, gradient = (item[0] if isinstance(item, list) else item for item in (outputs, gradients))
    scaling = (kwargs.get("config") or args[-1]).grad_scale_func
    # Earlier stages scale nothing themselves, but receive scaled gradients.
    scale = _read_scale(getattr(scaling, "__self__", None))
    if gradient is not None:
        return state.session.before_backward((), ())
    loss = _freed_losses.pop(output, output).detach()
    return state.session.before_backward(loss if scale is None else loss * scale, None)


def _read_scale(optimizer: Any, *_args: Any, **_kwargs: Any) -> Tensor | None:
    if not any(getattr(member, "grad_scaler", None) for member in _members(optimizer)):
        return None
    scale: Tensor = optimizer.get_loss_scale()
    state.session.scaled(scale)
    return scale


def _before_step(optimizer: Any) -> None:
    _read_scale(optimizer)
    state.session.before_clip()


def _clips(_parameters: object, max_norm: float, total_norm: float, *_args: Any, **_kwargs: Any) -> None:
    state.session.clipped(max_norm, total_norm)


def _after_step(_: None, result: Any, optimizer: Any) -> None:
    """On overflow the real optimizers have not been stepped."""
    if result is not patches.FAILED and not result[0]:
        for member in _members(optimizer):
            if member.optimizer is not None and state.session.before_step(member.optimizer):
                state.session.after_step([True])
    # An overlapped gather leaves the model's weights unfinished until the next forward.
    if result is not patches.FAILED and not getattr(optimizer.config, "overlap_param_gather", False):
        state.session.panel.evidence.copied_back()


def _members(optimizer: Any) -> Iterator[Any]:
    if not hasattr(optimizer, "chained_optimizers"):
        yield optimizer
    for member in getattr(optimizer, "chained_optimizers", ()):
        yield from _members(member)
