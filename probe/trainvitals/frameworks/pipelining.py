"""torch.distributed.pipelining: which stage a module is, and when a schedule's gradients are whole."""

from typing import Any

from trainvitals.hooks import patches, state
from trainvitals.hooks.backward import after_backward

PART = "pipelining"


def install() -> None:
    patches.once_imported("torch.distributed.pipelining.stage", PART, _patch_stages)
    patches.once_imported("torch.distributed.pipelining.schedules", PART, _patch_schedules)


def _patch_stages(module: Any) -> None:
    patches.surround(module._PipelineStageBase, "__init__", PART, after=_created)
    patches.surround(module._PipelineStageBase, "backward_maybe_with_nosync", PART, _before, after_backward)
    # Before torch 2.7 no schedule divides.
    if hasattr(module._PipelineStageBase, "scale_grads"):
        patches.surround(module._PipelineStageBase, "scale_grads", PART, _dividing)


def _patch_schedules(module: Any) -> None:
    for schedule in (module.PipelineScheduleSingle, module.PipelineScheduleMulti):
        patches.surround(schedule, "step", PART, after=_stepped)


def _created(_: None, result: object, stage: Any, *_args: Any, **_kwargs: Any) -> None:
    if result is not patches.FAILED:
        declared = state.session.registry.declared(stage.submod)
        declared.stage, declared.stage_count = stage.stage_index, stage.num_stages


def _before(
    _stage: object, backward_type: str, bwd_kwargs: dict[str, Any], *_args: Any, **_kwargs: Any
) -> bool | None:
    # Zero-bubble schedules split backward into calls of autograd.grad. The half for inputs passes the blocks.
    if backward_type == "input":
        return state.session.before_backward(bwd_kwargs["stage_output"], bwd_kwargs["output_grads"])
    return False


def _dividing(_stage: object, grad_scale_factor: int) -> None:
    state.session.journal.draft.grad_divisor = float(grad_scale_factor)


def _stepped(*_args: Any, **_kwargs: Any) -> None:
    # The schedule has now divided by the number of micro-batches, which is not clipping.
    state.session.gradients_settled(final=False)
