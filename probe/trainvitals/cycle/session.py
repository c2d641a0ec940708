"""Follows the training loop from event to event, and says what is measured when."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from trainvitals import notices, private
from trainvitals.boundary import guarded
from trainvitals.cycle.counter import StepCounter
from trainvitals.cycle.draft import Draft, LateRead
from trainvitals.cycle.registry import Registry
from trainvitals.cycle.trainee import Trainee
from trainvitals.devices import Marker
from trainvitals.kernels.reading import Reading, snapshot
from trainvitals.layouts import dtensor
from trainvitals.protocol.frames import StepSource
from trainvitals.protocol.settings import Settings
from trainvitals.signals import activations, scalars, weights
from trainvitals.signals.gradients import Gradients, add_gradients
from trainvitals.signals.local_gradients import LocalGradients
from trainvitals.signals.meter import Meter, Taken
from trainvitals.transport.sender import Sender

PART = "step cycle"
_MAX_PENDING_LOGS = 4096


@dataclass
class _Stepping:
    """An optimizer step in progress, with those that it steps in turn."""

    trainee: Trainee
    optimizers: list[Optimizer]
    rates: list[tuple[int, int, Reading]]
    depth: int = 1
    in_closure: bool = False
    gradients_read: bool = False
    gradients: tuple[Taken, LateRead | None] | None = None
    overflows: list[Reading] = field(default_factory=list)


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.signals = frozenset(settings.signals)
        self.counter = StepCounter()
        self.registry = Registry("grad_local" in self.signals, self.counter.retire)
        self.meter = Meter(settings.fused)
        self.sender = Sender(settings, self.meter.manifest)
        self.draft = Draft()
        self.activations = activations.Activations(self)
        self.loss_scale: Reading | None = None
        # Whether the work now running may belong to a step that takes the periodic signals.
        self.periodic = False
        # Set while a line search evaluates its closure again.
        self.muted = False
        # Set while a framework steps an optimizer only to allocate its state.
        self.rehearsing = False
        self._in_backward = False
        self._gradients = Gradients(self.meter) if "grad" in self.signals else None
        self._local_gradients = LocalGradients(self.meter) if "grad_local" in self.signals else None
        self._logbook = scalars.Logbook()
        # From a training forward to the next optimizer step.
        self._running = False
        self._scale_is_spent = False
        self._stepping: _Stepping | None = None
        self._last_marker: Marker | None = None

    def begin(self, phase: str) -> None:
        """Training work is about to run, so the step before it has ended."""
        if not self._running:
            self._send()
            self._running = True
            self.registry.verify()
            if self.counter.latest is None:
                self._start_counting()
            self._decide_periodic()
        self.sender.mark(self.counter.candidates()[0], phase)

    def poll(self) -> None:
        self.sender.poll()

    def current_draft(self) -> Draft:
        """Between steps, what is added belongs to the step just ended."""
        if not self._running:
            self.draft.step = self.counter.latest
        return self.draft

    def backward_trains(self) -> bool:
        return self._in_backward and not self.muted

    @guarded(PART)
    def set_step(self, number: int, source: StepSource) -> None:
        if self.counter.announce(number, source):
            self.begin("between")
            self._decide_periodic()

    @guarded("log")
    def log(self, values: Mapping[str, object]) -> None:
        if self.muted or (private.in_backward() and self.activations.thread.visit is activations.IGNORED):
            return
        draft = self.current_draft()
        if len(draft.logged) + len(draft.sample_ids) >= _MAX_PENDING_LOGS:
            self._send_logs_alone()
        for name, value in values.items():
            if value is not None:
                self._logbook.add(draft, name, value)

    @guarded(PART)
    def scaled(self, scale: Tensor | float) -> None:
        self.loss_scale, self._scale_is_spent = snapshot(scale), False

    @guarded(PART)
    def unscaled(self, optimizer: Optimizer) -> None:
        self.trainee_of(optimizer).unscaled = True

    @guarded(PART)
    def before_backward(self, roots: object, seeds: object) -> bool:
        """True for an outermost backward, whose end must be reported."""
        if self._in_backward or private.in_backward() or self.muted or not self.registry.trainees:
            return False
        if self._stepping is not None and not self._stepping.in_closure:
            self._stepping = None  # that step raised, so its end never came
        self.begin("backward")
        if self._scale_is_spent:
            self.loss_scale = None
        scalars.add_losses(self.draft, roots, seeds, self.loss_scale)
        self.activations.before_backward()
        self._in_backward = True
        for trainee in self._active():
            trainee.unscaled = False
            if self._local_gradients:
                self._local_gradients.before_backward(trainee, self.loss_scale)
        return True

    @guarded(PART)
    def after_backward(self) -> None:
        self._in_backward = False
        # The device now has the most work queued, so finishing an earlier frame costs it least.
        self.poll()
        synchronised = self.registry.synchronises()
        for trainee in self._active():
            if self._local_gradients:
                self._local_gradients.after_backward(trainee, synchronised)
        self.gradients_settled(final=synchronised and self.registry.place.stage_count == 1)

    @guarded(PART)
    def gradients_settled(self, final: bool) -> None:
        """Backward is over. With `final`, no reduction but a hand-written one can follow."""
        if self._gradients:
            for trainee in self._active():
                self._gradients.after_backward(trainee, self._scale_on(trainee), final and trainee.reduced)

    @guarded(PART)
    def before_clip(self) -> None:
        if self._gradients and not self.muted and not (self._stepping and self._stepping.gradients_read):
            self._resume()
            for trainee in self._active():
                self._gradients.before_clip(trainee, self._scale_on(trainee))

    @guarded(PART)
    def clipped(self, threshold: float, norm: Tensor | float | None) -> None:
        if not self.muted:
            self._resume()
            scalars.add_clip(self.draft, threshold, norm)

    @guarded(PART)
    def before_step(self, optimizer: Optimizer, has_closure: bool = False) -> bool:
        """True for an outermost step."""
        if self.rehearsing:
            return False
        trainee = self.trainee_of(optimizer)
        if self._stepping is not None:
            self._stepping.depth += 1
            if trainee is not self._stepping.trainee and optimizer not in self._stepping.optimizers:
                self._stepping.optimizers.append(optimizer)
                trainee.nested = not trainee.has_stepped
                self.counter.retire(trainee.serial)
            return False
        self._resume()
        if self.registry.stale or not trainee.has_stepped:
            self.registry.verify()
        self.sender.mark(self.counter.candidates()[0], "optimizer")
        earlier = (other for other, _ in self.registry.live() if other.serial < trainee.serial)
        first_group = sum(len(other.group_elements) for other in earlier if not other.nested)
        own = trainee.optimizer() or optimizer
        rates = scalars.read_rates(own, first_group, trainee.group_elements) or []
        self._stepping = _Stepping(trainee, [own], rates, in_closure=has_closure)
        if not has_closure:
            self._read_gradients(self._stepping)
        return True

    @guarded(PART)
    def after_closure(self) -> None:
        if self._stepping is not None and not self._stepping.gradients_read:
            self._read_gradients(self._stepping)
            self.muted = True

    @guarded(PART)
    def after_step(self, overflows: list[Tensor] | list[bool] | None = None) -> None:
        stepping = self._stepping
        if stepping is None:
            return
        stepping.overflows += map(snapshot, overflows or ())
        stepping.depth -= 1
        if stepping.depth == 0:
            self._stepping, self.muted = None, False
            self._end_step(stepping)

    @guarded(PART)
    def abandon_step(self) -> None:
        self._stepping, self.muted = None, False

    @guarded(PART)
    def close(self) -> None:
        if self._running:
            self._send_logs_alone()
        else:
            self._send()
        self.sender.close()

    def _end_step(self, stepping: _Stepping) -> None:
        trainee, previous = stepping.trainee, self.counter.latest
        if not trainee.has_stepped:
            self._retire_predecessors(trainee)
        trainee.has_stepped, trainee.nested, trainee.unscaled = True, False, False
        began = self.counter.advance(trainee.serial)
        step = self.counter.latest
        assert step is not None
        if self.draft.step not in (None, step):
            self._send()
        if began and previous is not None and step <= previous:
            self.sender.begin_attempt()
        draft = self.draft
        draft.step, draft.ended_at = step, time.time()
        draft.overflows += stepping.overflows
        if self._local_gradients:
            self._local_gradients.after_step(trainee, draft)
        # An optimizer that steps again within a step, as a critic does, is read the first time.
        if self.counter.turns(trainee.serial) == 1:
            draft.rates += stepping.rates
            if stepping.gradients is not None:
                add_gradients(draft, *stepping.gradients)
            if step % self.settings.interval == 0:
                self._measure_periodic(stepping, with_frozen=began)
        if activations.PART not in notices.failed_parts:
            draft.signals |= self.signals & {"activation", "activation_grad"}
        marker = Marker(self.registry.device)
        draft.span = (draft.span[0] if draft.span else self._last_marker or marker, marker)
        self._last_marker = marker
        self._running, self._scale_is_spent = False, True
        if self.counter.complete:
            draft.final = True
            self._send()
        self.sender.mark(step, "between")

    def _measure_periodic(self, stepping: _Stepping, with_frozen: bool) -> None:
        if "param" in self.signals:
            weights.measure_weights(self.meter, stepping.trainee, with_frozen, self.draft)
        if not self.signals.isdisjoint(("exp_avg", "exp_avg_sq")):
            weights.measure_state(self.meter, stepping.trainee, stepping.optimizers, self.signals, self.draft)

    def _read_gradients(self, stepping: _Stepping) -> None:
        stepping.gradients_read, stepping.in_closure = True, False
        if self._gradients:
            stepping.gradients = self._gradients.before_step(
                stepping.trainee, self._scale_on(stepping.trainee)
            )

    def _resume(self) -> None:
        """Another optimizer of the same step carries on with the same draft."""
        if self.counter.complete or self.counter.latest is None:
            self.begin("optimizer")

    def _active(self) -> list[Trainee]:
        """The optimizers that can be expected to use the gradients now being computed."""
        latest = self.counter.latest
        return [
            trainee
            for trainee, _ in self.registry.live()
            if not trainee.nested
            and (trainee.has_stepped or (latest or 0) - (trainee.born_after or 0) < 2 or latest is None)
        ]

    def _scale_on(self, trainee: Trainee) -> Reading | None:
        return None if trainee.unscaled else self.loss_scale

    def trainee_of(self, optimizer: Optimizer) -> Trainee:
        # Accelerate's and Lightning's wrappers are not initialised as optimizers themselves.
        while id(optimizer) not in self.registry.trainees and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        return self.registry.add_optimizer(optimizer, self.counter.latest)

    def _retire_predecessors(self, trainee: Trainee) -> None:
        """An optimizer made mid-run for the same parameters replaces the old one."""
        if trainee.born_after is not None:
            for other, _ in self.registry.live():
                if other.has_stepped and not set(other.parameter_ids).isdisjoint(trainee.parameter_ids):
                    other.has_stepped, other.nested = False, True
                    self.counter.retire(other.serial)

    def _start_counting(self) -> None:
        live = self.registry.live()
        self.counter.expect(trainee.serial for trainee, _ in live)
        self._last_marker = Marker(self.registry.device)
        if self.counter.source == "guess" and live and (taken := _steps_taken(live[0][1])):
            self.counter.announce(taken + 1, "optimizer")

    def _decide_periodic(self) -> None:
        self.periodic = any(step % self.settings.interval == 0 for step in self.counter.candidates())

    def _send(self) -> None:
        if self.draft.step is not None:
            draft, self.draft = self.draft, Draft()
            if not draft.is_empty():
                self.sender.post(draft, self.registry.place, self.counter.source)

    def _send_logs_alone(self) -> None:
        draft = self.draft
        step = self.counter.candidates()[0] if draft.step is None else draft.step
        logs = Draft(step, logged=draft.logged, sample_ids=draft.sample_ids)
        draft.logged, draft.sample_ids = [], []
        if self.counter.latest is not None and not logs.is_empty():
            self.sender.post(logs, self.registry.place, self.counter.source)


def _steps_taken(optimizer: Optimizer) -> int:
    """The optimizer's own count after a resume. The one host read that the probe ever makes."""
    inner = getattr(optimizer, "optim", optimizer)  # ZeroRedundancyOptimizer
    for state in (*inner.state.values(), *inner.param_groups):
        count = state.get("step") if isinstance(state, dict) else None
        if count is not None:
            return int(dtensor.local(count) if isinstance(count, Tensor) else count)
    return 0
