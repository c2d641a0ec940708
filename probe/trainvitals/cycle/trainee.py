"""What the probe knows about one optimizer."""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from trainvitals.kernels.reading import Reading
from trainvitals.layouts.holding import Holding
from trainvitals.layouts.survey import Unreduced

if TYPE_CHECKING:
    from trainvitals.cycle.draft import LateRead
    from trainvitals.signals.meter import Taken


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


@dataclass(eq=False)
class Trainee:
    serial: int
    optimizer: "weakref.ref[Optimizer]"
    # The latest step when it was created.
    born_after: int | None
    parameter_ids: list[int] = field(default_factory=list)
    # In the model's order.
    holdings: list[Holding] = field(default_factory=list)
    unreduced: dict[Holding, Unreduced] = field(default_factory=dict)
    group_elements: list[int] = field(default_factory=list)
    # Whether backward leaves all its gradients as the optimizer will get them, but for clipping.
    reduced: bool = False
    # Manifest ids by signal and by the id of a holding, until the next survey.
    entries: dict[str, dict[int, int]] = field(default_factory=dict)
    # By signal: the holdings last measured without exception, and their ids.
    usual_entries: dict[str, tuple[list[Holding], list[int]]] = field(default_factory=dict)
    shares_parameters: bool = False
    has_stepped: bool = False
    # Stepped only from inside another optimizer's step, which speaks for it.
    nested: bool = False
    unscaled: bool = False
    # Those of its holdings that the setting `parameters` matches.
    chosen: list[Holding] = field(default_factory=list)


@dataclass
class Stepping:
    """An optimizer step in progress, with those that it steps in turn."""

    trainee: Trainee
    optimizers: list[Optimizer]
    rates: list[tuple[int, int, Reading | None]]
    depth: int = 1
    in_closure: bool = False
    # An engine that clips, steps and copies the weights back, all in one call.
    is_engine: bool = False
    gradients_read: bool = False
    gradients: "tuple[Taken, LateRead | None] | None" = None
    overflows: list[Reading] = field(default_factory=list)
    # Whether it turned out to be the first of its step.
    leads: bool = False
    # What a signal keeps from before the step until after it.
    kept: dict[str, Any] = field(default_factory=dict)
