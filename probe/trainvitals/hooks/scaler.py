"""GradScaler. Its step counts as the optimizer's, so that a skipped iteration is a step too."""

from typing import Any

import torch
from torch.optim import Optimizer

from trainvitals import private
from trainvitals.hooks import patches, state

PART = "loss scaling"
# Subclasses that override these methods without calling the base's.
_SUBCLASSES = {
    "torch.distributed.fsdp.sharded_grad_scaler": "ShardedGradScaler",
    "torch_npu.npu.amp.grad_scaler": "GradScaler",
    "torch_npu.npu.amp.sharded_grad_scaler": "_ShardedGradScaler",
}


def install() -> None:
    _patch(torch.amp.GradScaler)
    for name, attribute in _SUBCLASSES.items():
        patches.once_imported(name, name, lambda module, it=attribute: _patch(getattr(module, it)))  # type: ignore[misc]


def _patch(scaler: type) -> None:
    hooks: dict[str, Any] = {
        "scale": (None, _scaled),
        "unscale_": (None, _unscaled),
        "step": (_before, _after),
    }
    for name in hooks.keys() & vars(scaler).keys():
        patches.surround(scaler, name, PART, *hooks[name])


def _scaled(_: None, result: object, scaler: Any, *_args: Any, **_kwargs: Any) -> None:
    if (scale := private.loss_scale(scaler)) is not None:
        state.session.scaled(scale, result)


def _unscaled(_: None, result: object, scaler: Any, optimizer: Optimizer) -> None:
    if scaler.is_enabled() and result is not patches.FAILED:
        state.session.unscaled(optimizer)


def _before(scaler: Any, optimizer: Optimizer, *_args: Any, **_kwargs: Any) -> bool:
    return bool(scaler.is_enabled()) and state.session.before_step(optimizer) is not None


def _after(
    entered: bool, result: object, scaler: Any, optimizer: Optimizer, *_args: Any, **_kwargs: Any
) -> None:
    if entered and result is patches.FAILED:
        state.session.abandon_step()
    elif entered:
        state.session.after_step(private.overflow_flags(scaler, optimizer))
