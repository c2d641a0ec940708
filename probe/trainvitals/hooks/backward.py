"""Backward calls. Tensor.backward goes through torch.autograd.backward."""

from typing import Any

import torch

from trainvitals.hooks import patches, state


def install() -> None:
    patches.surround(torch.autograd, "backward", "backward", _before, after_backward)


def _before(tensors: object = None, grad_tensors: object = None, *_args: Any, **_kwargs: Any) -> bool | None:
    return state.session.before_backward(tensors, grad_tensors)


def after_backward(outermost: bool | None, result: object, *_args: Any, **_kwargs: Any) -> None:
    if outermost:
        state.session.after_backward(result is not patches.FAILED)
