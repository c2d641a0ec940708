"""Reversible patches that keep a function's signature, result and exceptions."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import trainvitals
from trainvitals import imports, private
from trainvitals.boundary import guarded

FAILED, _ABSENT = object(), object()

undo = ExitStack()


def replace(owner: Any, name: str, value: object) -> None:
    inherited = name not in vars(owner)
    original = vars(owner).get(name)
    setattr(owner, name, value)

    def restore() -> None:
        # A patch that someone laid over ours stays, and ours does nothing from now on.
        if vars(owner).get(name) is value:
            delattr(owner, name) if inherited else setattr(owner, name, original)

    undo.callback(restore)


def surround(
    owner: Any,
    name: str,
    part: str,
    before: Callable[..., Any] | None = None,
    after: Callable[..., object] | None = None,
) -> Callable[..., Any]:
    """Calls `before(*args)` and then, even on an error, `after(its result, result or FAILED, *args)`."""
    original = getattr(owner, name)
    enter, leave = (hook and guarded(part)(hook) for hook in (before, after))
    installed, is_native = trainvitals._calls, type(owner).__name__ == "pybind11_type"

    def from_outside(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    def patched(first: Any = _ABSENT, /, *rest: Any, **kwargs: Any) -> Any:
        args = rest if first is _ABSENT else (first, *rest)
        if private.is_compiling():
            return original(*args, **kwargs)
        call = from_outside if is_native and _is_for_an_override(owner, name, first) else original
        if trainvitals._calls is not installed:
            return call(*args, **kwargs)
        entered = enter(*args, **kwargs) if enter else None
        result = FAILED
        try:
            result = call(*args, **kwargs)
            return result
        finally:
            if leave:
                leave(entered, result, *args, **kwargs)

    # pybind11 takes this for an override of a virtual method, and would call it again from the original,
    # unless the calling frame has the method's name and `self` first.
    patched.__code__ = patched.__code__.replace(co_name=name)
    functools.update_wrapper(patched, original)
    private.never_compile(patched, or_callees=False)
    replace(owner, name, patched)
    return patched


def _is_for_an_override(owner: type, name: str, instance: object) -> bool:
    """`Base.method(instance)` reaches a Python override of a virtual method, unless that is the caller."""
    if getattr(type(instance), name, None) is getattr(owner, name):
        return False
    caller = sys._getframe(1).f_back
    return caller is None or caller.f_code.co_name != name


def once_imported(module: str, part: str, patch: Callable[[Any], object]) -> None:
    """Gives `patch` the module when the trainer imports it. A version that lacks a name fails `part`."""
    imports.when_imported(module, guarded(part)(lambda: patch(sys.modules[module])))
