"""The one boundary between trainer and probe: errors stop here, and the trainer sees no probe operation."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from trainvitals import devices, notices, private

_P = ParamSpec("_P")
_R = TypeVar("_R")


def guarded(part: str) -> Callable[[Callable[_P, _R]], Callable[_P, _R | None]]:
    """After one error, every function of `part` does nothing and returns None."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R | None]:
        @functools.wraps(function)
        def cross(*args: _P.args, **kwargs: _P.kwargs) -> _R | None:
            if private.is_compiling() or part in notices.failed_parts:
                return None
            try:
                # Work recorded into a device graph would replay with nobody to read it.
                if devices.capturing():
                    return None
                with private.no_function_modes():
                    if not private.dispatch_mode_count():
                        return function(*args, **kwargs)
                    if private.is_tracing():
                        return None
                    # Selective checkpointing would replay our results to the model.
                    with private.no_dispatch_modes():
                        return function(*args, **kwargs)
            except Exception as error:  # noqa: BLE001
                notices.fail(part, error)
                return None

        private.never_compile(cross, or_callees=True)
        return cross

    return decorate
