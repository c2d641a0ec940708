"""DeepSpeed's engine, which scales, clips and steps for the script."""

import weakref
from functools import partial
from typing import Any

import torch

from trainvitals import notices
from trainvitals.frameworks.deepspeed_masters import is_known, is_stage3, refine, stage3_groups
from trainvitals.frameworks.regrouped import regroup
from trainvitals.hooks import patches, state

PART = "deepspeed"

# Those that train, the oldest first.
_engines: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()


def install() -> None:
    patches.once_imported("deepspeed.runtime.engine", PART, _patch_engine)
    patches.once_imported("deepspeed.runtime.zero.stage3", PART, _patch_stage3)


def _patch_engine(module: Any) -> None:
    engine = module.DeepSpeedEngine
    patches.surround(engine, "__init__", PART, _creating, _created)
    for name in ("forward", "backward"):
        patches.surround(engine, name, PART, before=_works)
    patches.surround(engine, "_take_model_step", PART, _before_step, _after_step)


def _patch_stage3(module: Any) -> None:
    patches.surround(module.DeepSpeedZeroOptimizer_Stage3, "_pre_step", PART, after=_stage3_is_ready)


def _creating(*_args: Any, **_kwargs: Any) -> None:
    # Some of its optimizers take a step on zero gradients, to allocate their state.
    state.session.rehearsing = True


def _created(_: None, result: object, engine: Any, *_args: Any, **_kwargs: Any) -> None:
    state.session.rehearsing = False
    # A reference or reward model gets an engine too.
    if result is patches.FAILED or type(engine.basic_optimizer).__name__ in ("NoneType", "DummyOptim"):
        return
    _engines[engine] = None
    outer, declared = engine.optimizer, state.session.registry.declared(engine)
    if engine.pipeline_parallelism:
        declared.stage, declared.stage_count = engine.module.stage_id, engine.module.num_stages
    if outer is engine.basic_optimizer:
        return
    declared.refine = partial(refine, weakref.ref(outer), {})
    if not is_known(outer):
        notices.note(
            f"DeepSpeed's {type(outer).__name__} keeps gradients and weights where the probe cannot read "
            "them, so they stay empty; reported_grad_norm is DeepSpeed's own."
        )
        trained = [weakref.ref(tensor) for tensor in engine.module.parameters() if tensor.requires_grad]
        regroup(outer.optimizer, lambda inner: [inner.param_groups[0] | {"params": [it() for it in trained]}])
    elif is_stage3(outer):
        regroup(outer.optimizer, partial(stage3_groups, weakref.ref(outer)))
    if "grad_local" in state.session.panel.signals:
        notices.note("grad_local is empty under DeepSpeed's own optimizers, which move gradients away.")


def _works(engine: Any, *_args: Any, **_kwargs: Any) -> None:
    if engine not in _engines or not (engine.module.training and torch.is_grad_enabled()):
        return
    if engine is next(iter(_engines)):
        state.session.set_step(engine.global_steps + 1, "framework")
    # Releases that have engine.scale apply the loss scale only for ZeRO's optimizers.
    if engine.fp16_enabled() and (hasattr(engine.optimizer, "scale_if_loss") or not hasattr(engine, "scale")):
        state.session.scaled(engine.optimizer.loss_scale)


def _before_step(engine: Any, *_args: Any, **_kwargs: Any) -> None:
    if not is_stage3(engine.optimizer):
        _begin_step(engine.optimizer)


def _stage3_is_ready(_: None, _result: object, outer: Any) -> None:
    # Until now, a parameter that this step did not use still had an earlier step's gradient.
    if is_stage3(outer) and any(engine.optimizer is outer for engine in _engines):
        _begin_step(outer)


def _begin_step(outer: Any) -> None:
    """DeepSpeed then steps the real optimizer once per group, or on overflow not at all."""
    state.session.before_clip()
    state.session.before_step(outer, is_engine=True)


def _after_step(_: None, result: object, engine: Any, *_args: Any, **_kwargs: Any) -> None:
    if result is patches.FAILED:
        state.session.abandon_step()
        return
    skipped = getattr(engine.optimizer, "overflow", False)
    if engine.gradient_clipping() > 0:
        state.session.clipped(engine.gradient_clipping(), engine.get_global_grad_norm())
    state.session.after_step([skipped])
