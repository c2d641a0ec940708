"""Which of the live optimizers take part in a step."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainvitals.cycle.counter import StepCounter
from trainvitals.cycle.registry import Registry
from trainvitals.cycle.trainee import Stepping, Trainee
from trainvitals.kernels.reading import Reading
from trainvitals.layouts import dtensor
from trainvitals.signals import readouts

_MAX_SKIPS = 64


class Roster:
    def __init__(self, registry: Registry, counter: StepCounter) -> None:
        self._registry = registry
        self._counter = counter
        # The process's first optimizer, while it has no state, and its first step.
        self._stateless: tuple[int, int | None] | None = None

    def trainee_of(self, optimizer: Optimizer) -> Trainee:
        # Accelerate's and Lightning's wrappers are not initialised as optimizers themselves.
        while id(optimizer) not in self._registry.trainees and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return self._registry.add_optimizer(optimizer, self._counter.latest)

    def active(self) -> list[Trainee]:
        """The optimizers that can be expected to use the gradients now being computed."""
        latest, expected = self._counter.latest, self._counter.expected
        return [
            trainee
            for trainee, _ in self._registry.live()
            if not trainee.nested
            and (latest is None or trainee.serial in expected or trainee.born_after == latest)
        ]

    def begin_counting(self) -> None:
        live = self._registry.live()
        self._counter.expect(trainee.serial for trainee, _ in live)
        if self._counter.source == "guess" and live and (taken := _steps_taken(live[0][1])):
            self._counter.announce(taken + 1, "optimizer")

    def admit(self, newcomer: Trainee) -> None:
        """For an optimizer whose first step follows a forward of its own.

        One made mid-run, or for the very same parameters, begins a new phase of training.
        """
        own = set(newcomer.parameter_ids)
        for other, _ in self._registry.live():
            is_new_phase = newcomer.born_after is not None or own == set(other.parameter_ids)
            gives_way = other.serial == self._counter.lead or not own.isdisjoint(other.parameter_ids)
            if other.has_stepped and is_new_phase and gives_way:
                self._counter.retire(other.serial)

    def before_step(self, trainee: Trainee) -> None:
        is_first = self._counter.latest is None and self._stateless is None
        if is_first and not any(optimizer.state for _, optimizer in self._registry.live()):
            self._stateless = trainee.serial, None

    def fresh_state_at(self, stepping: Stepping, step: int) -> int | None:
        """The first step, once, if the optimizer had no state then and turns out to keep some."""
        if self._stateless is None or self._stateless[0] != stepping.trainee.serial:
            return None
        first_step = step if self._stateless[1] is None else self._stateless[1]
        # A skipped step leaves it without, and plain SGD never has any.
        has_state = any(any(optimizer.state.values()) for optimizer in stepping.optimizers)
        is_settled = has_state or step - first_step > _MAX_SKIPS
        self._stateless = None if is_settled else (stepping.trainee.serial, first_step)
        return first_step if has_state else None

    def rates(self, stepping: Trainee) -> list[tuple[int, int, Reading | None]]:
        """Number, size and rate of each group. One that sits this step out has no rate."""
        rates: list[tuple[int, int, Reading | None]] = []
        first, expected = 0, self._counter.expected
        for trainee, optimizer in self._registry.live():
            if trainee is stepping:
                rates += readouts.read_rates(optimizer, first, trainee.group_elements) or ()
            elif trainee.has_stepped and trainee.serial in expected and self._counter.lead is not None:
                rates += ((first + at, size, None) for at, size in enumerate(trainee.group_elements))
            first += 0 if trainee.nested else len(trainee.group_elements)
        return rates


def _steps_taken(optimizer: Optimizer) -> int:
    """The optimizer's own count after a resume. The one host read that the probe ever makes."""
    inner = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer
    # A parameter that is not used on every step has a lower count.
    states = (state for state in (*inner.state.values(), *inner.param_groups) if isinstance(state, dict))
    counts = [state["step"] for state in states if state.get("step") is not None]
    counts = [dtensor.local(count) if isinstance(count, Tensor) else count for count in counts]
    on_device = [count for count in counts if isinstance(count, Tensor) and not count.is_cpu]
    on_host = [int(count) for count in counts if not isinstance(count, Tensor) or count.is_cpu]
    if on_device:
        on_host.append(
            int(torch.stack([count for count in on_device if count.device == on_device[0].device]).max())
        )
    return max(on_host, default=0)
