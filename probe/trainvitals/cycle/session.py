"""Follows the training loop from event to event, and says what is measured when."""

import math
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
from trainvitals.cycle.roster import Roster
from trainvitals.cycle.thread import TrainingThread
from trainvitals.cycle.trainee import Trainee
from trainvitals.devices import Marker
from trainvitals.kernels.reading import Reading, snapshot
from trainvitals.protocol.frames import StepSource
from trainvitals.protocol.settings import Settings
from trainvitals.signals import activations, scalars, weights
from trainvitals.signals.gradients import Gradients, add_gradients
from trainvitals.signals.local_gradients import LocalGradients
from trainvitals.signals.meter import Meter, Taken
from trainvitals.transport.sender import Sender

PART = "step cycle"
_MAX_PENDING = 4096
_LATE_LOG_SECONDS = 0.2
_MAX_LATE_POSTS = 16


@dataclass
class _Stepping:
    """An optimizer step in progress, with those that it steps in turn."""

    trainee: Trainee
    optimizers: list[Optimizer]
    rates: list[tuple[int, int, Reading | None]]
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
        self.roster = Roster(self.registry, self.counter)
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
        self._has_backward = False
        # The step in which a clipper ran, until an optimizer step or another backward follows.
        self._clipped_in: int | None = None
        self._scale_is_spent = False
        self._stepping: _Stepping | None = None
        self._last_marker: Marker | None = None
        self._ended_at, self._late_posts = math.inf, 0
        self._thread = TrainingThread()

    def begin(self, phase: str) -> None:
        """Training work is about to run, so the step before it has ended."""
        if not self._running:
            self._send()
            self._running = True
            self.registry.verify()
            if self.counter.latest is None:
                self.roster.begin_counting()
                self._last_marker = Marker(self.registry.device)
            self._decide_periodic()
        self.sender.mark(self.counter.candidates()[0], phase)

    def poll(self) -> None:
        self.sender.poll()

    def current_draft(self) -> Draft:
        """Between steps, what is added belongs to the step just ended."""
        draft = self.draft
        if not self._running:
            draft.step = self.counter.latest
        if draft.pending() >= _MAX_PENDING:
            self._send_early(logs_only=False)
        return draft

    def follows_thread(self) -> bool:
        return self._thread.claim(mid_step=self._has_backward)

    def backward_trains(self) -> bool:
        return self._in_backward and not self.muted

    @guarded(PART)
    def set_step(self, number: int, source: StepSource) -> None:
        if self.follows_thread() and self.counter.announce(number, source):
            self.begin("between")
            self._decide_periodic()

    @guarded("log")
    def log(self, values: Mapping[str, object]) -> None:
        if self.muted or (private.in_backward() and self.activations.thread.visit is activations.IGNORED):
            return
        draft = self.current_draft()
        for name, value in values.items():
            if value is not None:
                self._logbook.add(draft, name, value)
        # Validation results must not wait for a next forward, which a checkpoint or a SIGTERM may hold off.
        is_late = not self._running and time.monotonic() - self._ended_at > _LATE_LOG_SECONDS
        if is_late and self._late_posts < _MAX_LATE_POSTS:
            self._late_posts += 1
            self._send()

    @guarded(PART)
    def scaled(self, scale: Tensor | float) -> None:
        if self.follows_thread():
            self.loss_scale, self._scale_is_spent = snapshot(scale), False

    @guarded(PART)
    def unscaled(self, optimizer: Optimizer) -> None:
        self.roster.trainee_of(optimizer).unscaled = True

    @guarded(PART)
    def before_backward(self, roots: object, seeds: object) -> bool:
        """True for an outermost backward, whose end must be reported."""
        if self._in_backward or private.in_backward() or self.muted or not self.registry.trainees:
            return False
        if not self.follows_thread():
            return False
        if self._stepping is not None and not self._stepping.in_closure:
            self._stepping = None  # that step raised, so its end never came
        if self.activations.is_evaluation() and not self._has_backward:
            return False
        if self._gradients and self._has_backward:
            cleared = [self._gradients.before_backward(trainee) for trainee in self.roster.active()]
            if self._clipped_in is not None and all(cleared):
                self._end_abandoned(self._clipped_in)
        self.begin("backward")
        self._has_backward, self._clipped_in = True, None
        if self._scale_is_spent:
            self.loss_scale = None
        scalars.add_losses(self.current_draft(), roots, seeds, self.loss_scale)
        self.activations.before_backward()
        self._in_backward = True
        for trainee in self.roster.active():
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
        if self._local_gradients:
            for trainee in self.roster.active():
                self._local_gradients.after_backward(trainee, synchronised)
        self.gradients_settled(final=synchronised and self.registry.place.stage_count == 1)

    @guarded(PART)
    def gradients_settled(self, final: bool) -> None:
        """Backward is over. With `final`, no reduction but a hand-written one can follow."""
        if self._gradients:
            self._gradients.keep_only(active := self.roster.active())
            for trainee in active:
                self._gradients.after_backward(trainee, self._scale_on(trainee), final and trainee.reduced)

    @guarded(PART)
    def before_clip(self) -> None:
        already_read = self.muted or (self._stepping is not None and self._stepping.gradients_read)
        if self._gradients and not already_read and self.follows_thread():
            self._resume()
            for trainee in self.roster.active():
                self._gradients.before_clip(trainee, self._scale_on(trainee))

    @guarded(PART)
    def clipped(self, threshold: float, norm: Tensor | float | None) -> None:
        if not self.muted and self.follows_thread():
            self._resume()
            scalars.add_clip(self.draft, threshold, norm)
            self._clipped_in = (
                self.counter.upcoming if self.counter.candidates() == (self.counter.upcoming,) else None
            )

    @guarded(PART)
    def before_step(self, optimizer: Optimizer, has_closure: bool = False) -> bool:
        """True for an outermost step."""
        if self.rehearsing or not self.follows_thread():
            return False
        trainee = self.roster.trainee_of(optimizer)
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
        if self.counter.latest is None:
            # A script may run a forward before it loads its checkpoint.
            self.roster.begin_counting()
        elif self._running and not trainee.has_stepped:
            self.roster.admit(trainee)
        own = trainee.optimizer() or optimizer
        self._stepping = _Stepping(trainee, [own], self.roster.rates(trainee), in_closure=has_closure)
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
        if stepping is None or not self.follows_thread():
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
            self._send_early(logs_only=True)
        else:
            self._send()
        self.sender.close()

    def _end_step(self, stepping: _Stepping) -> None:
        trainee, previous = stepping.trainee, self.counter.latest
        trainee.has_stepped, trainee.nested, trainee.unscaled = True, False, False
        began = self.counter.advance(trainee.serial)
        step = self.counter.latest
        assert step is not None
        # Two readings of one parameter must reach the daemon apart, or they would be pooled.
        if self.draft.step not in (None, step) or (self.draft.span and trainee.shares_parameters):
            self._send()
        if began and previous is not None and step <= previous:
            self.sender.begin_attempt()
        draft = self.draft
        draft.step = step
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
        if not self._has_backward:
            self.activations.no_backward_counted()
        self._seal()
        self._scale_is_spent = True
        if self.counter.complete:
            draft.final = True
            self._send()
        self.sender.mark(step, "between")

    def _measure_periodic(self, stepping: _Stepping, with_frozen: bool) -> None:
        if "param" in self.signals:
            frozen = self.registry.frozen() if with_frozen else []
            weights.measure_weights(self.meter, stepping.trainee, frozen, self.draft)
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

    def _scale_on(self, trainee: Trainee) -> Reading | None:
        return None if trainee.unscaled else self.loss_scale

    def _end_abandoned(self, step: int) -> None:
        """The script clipped, looked, and threw the gradients away. That is a skipped step."""
        self.counter.skip(step)
        self.draft.step, self.draft.final = step, True
        self.draft.overflows.append(snapshot(1.0))
        for trainee in self.roster.active():
            if self._gradients and (gradients := self._gradients.before_step(trainee, None)):
                add_gradients(self.draft, *gradients)
        self._seal()
        self._send()

    def _seal(self) -> None:
        draft = self.draft
        if activations.PART not in notices.failed_parts:
            draft.signals |= self.signals & {"activation", "activation_grad"}
        marker = Marker(self.registry.device)
        draft.span = (draft.span[0] if draft.span else self._last_marker or marker, marker)
        draft.ended_at, draft.lead, self._last_marker = time.time(), self.counter.lead, marker
        self._ended_at, self._late_posts = time.monotonic(), 0
        self._running, self._has_backward, self._clipped_in = False, False, None

    def _decide_periodic(self) -> None:
        self.periodic = any(step % self.settings.interval == 0 for step in self.counter.candidates())

    def _send(self) -> None:
        if self.draft.step is not None:
            draft, self.draft = self.draft, Draft()
            if not draft.is_empty():
                self.sender.post(draft, self.registry.place, self.counter.source)

    def _send_early(self, logs_only: bool) -> None:
        """The daemon adds a step's frames up, so a very long step need not pile up here."""
        draft = self.draft
        early = Draft(self.counter.candidates()[0] if draft.step is None else draft.step)
        for name in ("logged", "sample_ids", *(() if logs_only else ("losses", "measurements"))):
            setattr(early, name, getattr(draft, name))
            setattr(draft, name, [])
        # Logging alone does not make a process a rank.
        if (self.counter.latest is not None or self._has_backward) and not early.is_empty():
            self.sender.post(early, self.registry.place, self.counter.source)
