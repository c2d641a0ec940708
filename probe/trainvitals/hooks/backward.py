"""Backward calls. Tensor.backward goes through torch.autograd.backward."""

import functools
from typing import Any

import torch

import trainvitals
from trainvitals import private
from trainvitals.hooks import patches, state


def install() -> None:
    original = torch.autograd.backward

    @functools.wraps(original)
    def audited(*args: Any, **kwargs: Any) -> Any:
        is_watched = not private.is_compiling() and trainvitals._calls is not None
        audit = state.session.enter_audit(args[0] if args else kwargs.get("tensors")) if is_watched else None
        try:
            return original(*args, **kwargs)
        finally:
            if audit is not None:
                audit.close()

    private.never_compile(audited, or_callees=False)
    patches.replace(torch.autograd, "backward", audited)
    patches.surround(torch.autograd, "backward", "backward", _before, after_backward)


def _before(tensors: object = None, grad_tensors: object = None, *_args: Any, **_kwargs: Any) -> bool | None:
    return state.session.before_backward(tensors, grad_tensors)


def after_backward(outermost: bool | None, result: object, *_args: Any, **_kwargs: Any) -> None:
    if outermost:
        state.session.after_backward(result is not patches.FAILED)
