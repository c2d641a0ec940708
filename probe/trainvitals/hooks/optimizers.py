"""Optimizers: their creation, their steps and their closures."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from trainvitals import private
from trainvitals.boundary import guarded
from trainvitals.hooks import patches, state

PART = "optimizer"
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def install() -> None:
    patches.surround(Optimizer, "__init__", PART, after=_created)
    # In a compiled step the hooks would be traced away. The optimizer's own work is still compiled.
    private.never_compile(Optimizer.profile_hook_step(install), or_callees=False)
    patches.undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    patches.undo.callback(register_optimizer_step_post_hook(_after_step).remove)


def _created(_: None, result: object, optimizer: Optimizer, *_args: Any, **_kwargs: Any) -> None:
    if result is not patches.FAILED:
        state.session.registry.add_optimizer(optimizer, state.session.counter.latest)


@guarded(PART)
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments | None:
    # `args` starts with the optimizer.
    closure = kwargs.get("closure", args[1] if len(args) > 1 and _is_closure(optimizer, args[1]) else None)
    if callable(closure) and not isinstance(closure, _Reporting):
        state.session.before_new_closure(optimizer)
    if not (state.session.before_step(optimizer, callable(closure)) and callable(closure)):
        return None
    if "closure" in kwargs:
        return args, {**kwargs, "closure": _Reporting(closure)}
    return (args[0], _Reporting(closure), *args[2:]), kwargs


@guarded(PART)
def _after_step(*_args: Any) -> None:
    state.session.after_step()


def _is_closure(optimizer: Optimizer, first: object) -> bool:
    """Some optimizers take the model, or another object that can be called."""
    if isinstance(first, _Reporting | FunctionType | MethodType | partial):
        return True
    return callable(first) and list(inspect.signature(type(optimizer).step).parameters)[1:2] == ["closure"]


class _Reporting:
    """Stands in for a closure, attributes and all."""

    __slots__ = ("__wrapped__",)

    def __init__(self, closure: Callable[..., Any]) -> None:
        object.__setattr__(self, "__wrapped__", closure)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            loss = self.__wrapped__(*args, **kwargs)
        except BaseException:
            state.session.abandon_step()
            raise
        state.session.after_closure()
        return loss


private.never_compile(_Reporting.__call__, or_callees=False)
