"""For an optimizer whose own `param_groups` do not say what it trains, or at which rate."""

from collections.abc import Callable
from typing import Any, Self, TypeAlias

from torch.optim import Optimizer

from trainvitals.hooks import state

Groups: TypeAlias = list[dict[str, Any]]


class _Regrouped:
    """Takes the place of the weak reference to an optimizer, and of the optimizer behind it."""

    def __init__(self, reference: Callable[[], Any], groups_of: Callable[[Any], Groups]) -> None:
        self._reference = reference
        self._groups_of = groups_of

    def __call__(self) -> Self | None:
        return None if self._reference() is None else self

    @property
    def param_groups(self) -> Groups:
        optimizer = self._reference()
        return [] if optimizer is None else self._groups_of(optimizer)

    @property
    def state(self) -> Any:
        return getattr(self._reference(), "state", {})


def regroup(optimizer: Optimizer, groups_of: Callable[[Any], Groups]) -> None:
    """From now on the probe sees `groups_of(optimizer)`, which must not keep the optimizer alive."""
    trainee: Any = state.session.roster.trainee_of(optimizer)
    trainee.optimizer = _Regrouped(trainee.optimizer, groups_of)
    state.session.registry.stale = True
