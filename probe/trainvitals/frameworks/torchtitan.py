"""torchtitan: its container is an optimizer around the real ones, with a stale copy of their groups."""

from typing import Any

from trainvitals.frameworks.regrouped import Groups, regroup
from trainvitals.hooks import patches, state

PART = "torchtitan"


def install() -> None:
    for module in ("torchtitan.components.optimizer", "torchtitan.components.optim.optimizer"):
        patches.once_imported(module, PART, _patch)


def _patch(module: Any) -> None:
    patches.surround(module.OptimizersContainer, "_post_init", PART, after=_created)


def _created(_: None, result: object, container: Any, *_args: Any, **_kwargs: Any) -> None:
    if result is patches.FAILED:
        return
    kind = type(container).__name__
    # These two are stepped but update no weight, so the weights they list would be counted twice.
    regroup(container, (lambda _: []) if kind in ("EMA", "OptimizersInBackwardContainer") else _groups_of)
    for member in container.optimizers:
        state.session.roster.trainee_of(member).nested = kind != "OptimizersInBackwardContainer"


def _groups_of(container: Any) -> Groups:
    """The scheduler changes only the members' rates."""
    return [group for member in container.optimizers for group in member.param_groups]
