"""Follows the training loop from event to event, and says what is measured when."""

from collections.abc import Mapping
from contextlib import ExitStack
from weakref import WeakValueDictionary

from torch import Tensor
from torch.optim import Optimizer

from trainvitals import private
from trainvitals.boundary import guarded
from trainvitals.cycle.counter import StepCounter
from trainvitals.cycle.journal import Journal
from trainvitals.cycle.panel import Panel
from trainvitals.cycle.passes import IGNORED, Passes
from trainvitals.cycle.progress import Progress
from trainvitals.cycle.registry import Registry
from trainvitals.cycle.roster import Roster
from trainvitals.cycle.thread import TrainingThread
from trainvitals.cycle.trainee import Stepping, Trainee
from trainvitals.kernels.reading import Reading, snapshot
from trainvitals.layouts.world import rank_and_world_size
from trainvitals.protocol.frames import StepSource
from trainvitals.protocol.ring import Phase
from trainvitals.protocol.settings import Settings
from trainvitals.signals import readouts
from trainvitals.signals.gradients import add_gradients
from trainvitals.signals.meter import Meter
from trainvitals.signals.nested import tensors_in
from trainvitals.transport.sender import Sender

PART = "step cycle"


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.counter = StepCounter()
        self.registry = Registry(self.counter.retire, lambda: self.panel.arrange())
        self.roster = Roster(self.registry, self.counter)
        self.meter = Meter(settings.fused, settings.zero_threshold)
        self.sender = Sender(settings, self.meter.manifest)
        self.progress = Progress(self)
        self.journal = Journal(self)
        self.passes = Passes(self)
        self.panel: Panel = Panel(self)
        self.loss_scale: Reading | None = None
        # Set while a line search evaluates its closure again.
        self.muted = False
        # Set while a framework steps an optimizer only to allocate its state.
        self.rehearsing = False
        self._in_backward = False
        # The step in which a clipper ran, until an optimizer step or another backward follows.
        self._clipped_in: int | None = None
        self._scale_is_spent = False
        # One of these may have its backward only after another's optimizer step.
        self._scaled_losses: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._stepping: Stepping | None = None
        self.thread = TrainingThread()

    def begin(self, phase: Phase) -> None:
        if not self.journal.running:
            self.journal.open()
            self.registry.verify()
            if self.counter.latest is None:
                self.roster.begin_counting()
                self.journal.start_clock()
            self.panel.prepare()
            self.progress.has_peers = rank_and_world_size()[1] > 1
        self.progress.enter(self.counter.candidates()[0], phase)

    def follows_thread(self) -> bool:
        return self.thread.claim(mid_step=self.journal.has_backward)

    def backward_trains(self) -> bool:
        return self._in_backward and not self.muted

    def enter_audit(self, roots: object) -> ExitStack | None:
        """For a backward that is about to run. The caller must close what this returns."""
        return self.panel.audit.enter_backward(roots) if self.backward_trains() else None

    def is_first_of_its_stage(self) -> bool:
        """Or may be: a pipeline's ranks do not know which of them share a stage."""
        return (
            rank_and_world_size()[0] == 0
            or self.registry.place.stage_count > 1
            or not self.registry.place.uniform
        )

    @guarded(PART)
    def set_step(self, number: int, source: StepSource) -> None:
        if self.follows_thread() and self.counter.announce(number, source):
            self.begin("between")
            self.panel.prepare()

    @guarded("log")
    def log(self, values: Mapping[str, object]) -> None:
        if not (self.muted or (private.in_backward() and self.passes.thread.visit is IGNORED)):
            self.journal.log(values)

    @guarded(PART)
    def scaled(self, scale: Tensor | float, losses: object = None) -> None:
        if self.follows_thread():
            self.loss_scale, self._scale_is_spent = snapshot(scale), False
            self._scaled_losses.update((id(loss), loss) for loss in tensors_in(losses))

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
        if self.passes.is_evaluation() and not self.journal.has_backward:
            return False
        if self.panel.gradients and self.journal.has_backward:
            cleared = [self.panel.gradients.before_backward(trainee) for trainee in self.roster.active()]
            if self._clipped_in is not None and all(cleared):
                self._end_abandoned(self._clipped_in)
            elif cleared and all(cleared):
                self.journal.gradients_cleared()
        self.begin("backward")
        self.journal.has_backward, self._clipped_in = True, None
        if self._scale_is_spent and not any(id(root) in self._scaled_losses for root in tensors_in(roots)):
            self.loss_scale = None
        self.registry.follow(roots)
        readouts.add_losses(self.journal.current(), roots, seeds, self.loss_scale)
        self.passes.before_backward()
        if "evidence" in self.panel.signals:
            self.panel.identity.before_backward(roots)
        self._in_backward = True
        for trainee in self.roster.active():
            trainee.unscaled = False
            if self.panel.local_gradients:
                self.panel.local_gradients.before_backward(trainee, self.loss_scale)
        return True

    @guarded(PART)
    def after_backward(self, succeeded: bool) -> None:
        self._in_backward = False
        self.progress.leave(succeeded)
        self.journal.after_backward()
        # The device now has the most work queued, so finishing an earlier frame costs it least.
        self.sender.poll()
        synchronised = self.registry.synchronises()
        if self.panel.local_gradients:
            for trainee in self.roster.active():
                self.panel.local_gradients.after_backward(trainee, synchronised)
        self.gradients_settled(final=synchronised and self.registry.place.stage_count == 1)

    @guarded(PART)
    def gradients_settled(self, final: bool) -> None:
        """Backward is over. With `final`, no reduction but a hand-written one can follow."""
        if self.panel.gradients:
            self.panel.gradients.keep_only(active := self.roster.active())
            for trainee in active:
                self.panel.gradients.after_backward(
                    trainee, self.scale_on(trainee), final and trainee.reduced
                )

    @guarded(PART)
    def before_clip(self) -> None:
        already_read = self.muted or (self._stepping is not None and self._stepping.gradients_read)
        if self.panel.gradients and not already_read and self.follows_thread():
            self._resume()
            self._settle_cleared()
            for trainee in self.roster.active():
                self.panel.gradients.before_clip(trainee, self.scale_on(trainee))

    @guarded(PART)
    def clipped(self, threshold: float, norm: Tensor | float | None) -> None:
        if not self.muted and self.follows_thread():
            self._resume()
            if self._stepping is None:
                # No step need follow, as in a notebook.
                self.progress.leave()
            readouts.add_clip(self.journal.draft, threshold, norm)
            self._clipped_in = (
                self.counter.upcoming if self.counter.candidates() == (self.counter.upcoming,) else None
            )

    @guarded(PART)
    def before_step(self, optimizer: Optimizer, has_closure: bool = False, is_engine: bool = False) -> bool:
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
        self.progress.enter(self.counter.candidates()[0], "optimizer")
        if self.counter.latest is None:
            # A script may run a forward before it loads its checkpoint.
            self.roster.begin_counting()
            self.panel.prepare()
        elif self.journal.running and not trainee.has_stepped:
            self.roster.admit(trainee)
        own = trainee.optimizer() or optimizer
        self._stepping = Stepping(trainee, [own], self.roster.rates(trainee), 1, has_closure, is_engine)
        self.roster.before_step(trainee)
        if not has_closure:
            self._read_gradients(self._stepping)
        return True

    @guarded(PART)
    def before_new_closure(self, optimizer: Optimizer) -> None:
        """An optimizer that raises reports no end of its step. Its next closure shows that there was one."""
        if (
            self.muted
            and self._stepping
            and optimizer is self._stepping.optimizers[0]
            and self.follows_thread()
        ):
            self.abandon_step()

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
        self.progress.leave()
        self._stepping, self.muted = None, False

    @guarded(PART)
    def close(self) -> None:
        self.journal.close()
        self.sender.close()

    def _end_step(self, stepping: Stepping) -> None:
        trainee, previous = stepping.trainee, self.counter.latest
        trainee.has_stepped, trainee.nested, trainee.unscaled = True, False, False
        began = self.counter.advance(trainee.serial)
        step = self.counter.latest
        assert step is not None
        # Two readings of one parameter must reach the daemon apart, or they would be pooled.
        if self.journal.draft.step not in (None, step) or (
            self.journal.draft.span and trainee.shares_parameters
        ):
            self.journal.send()
        if began and previous is not None and step <= previous:
            self.sender.begin_attempt()
        draft = self.journal.draft
        draft.step = step
        draft.overflows += stepping.overflows
        draft.fresh_state_at = self.roster.fresh_state_at(stepping, step) or draft.fresh_state_at
        if self.panel.local_gradients:
            self.panel.local_gradients.after_step(trainee, draft)
        # An optimizer that steps again within a step, as a critic does, is read the first time.
        if self.counter.turns(trainee.serial) == 1:
            draft.rates += stepping.rates
            if stepping.gradients is not None:
                add_gradients(draft, *stepping.gradients)
            stepping.leads = began
            self.panel.after_step(stepping, step)
        if not self.journal.has_backward:
            self.passes.no_backward_counted()
        self._seal()
        self._scale_is_spent = True
        if self.counter.complete:
            draft.final = True
            self.journal.send()
        self.progress.enter(step, "between")

    def _read_gradients(self, stepping: Stepping) -> None:
        stepping.gradients_read, stepping.in_closure = True, False
        self._settle_cleared()
        if self.panel.gradients:
            stepping.gradients = self.panel.gradients.before_step(
                stepping.trainee, self.scale_on(stepping.trainee)
            )
        self.panel.before_step(stepping)

    def _settle_cleared(self) -> None:
        """Cleared gradients were thrown away, unless the script has mixed them into the last ones."""
        if self.journal.has_cleared() and (gradients := self.panel.gradients):
            self.journal.settle_cleared(all(map(gradients.is_as_backward_left_it, self.roster.active())))

    def _resume(self) -> None:
        """Another optimizer of the same step carries on with the same draft."""
        if self.counter.complete or self.counter.latest is None:
            self.begin("optimizer")

    def scale_on(self, trainee: Trainee) -> Reading | None:
        return None if trainee.unscaled else self.loss_scale

    def _end_abandoned(self, step: int) -> None:
        """The script clipped, looked, and threw the gradients away. That is a skipped step."""
        self.counter.skip(step)
        self.journal.draft.step, self.journal.draft.final = step, True
        self.journal.draft.overflows.append(snapshot(1.0))
        for trainee in self.roster.active():
            if self.panel.gradients and (gradients := self.panel.gradients.before_step(trainee, None)):
                add_gradients(self.journal.draft, *gradients)
        self._seal()
        self.journal.send()

    def _seal(self) -> None:
        self.panel.sign(self.journal.draft)
        self.journal.seal()
        self._clipped_in = None


private.never_compile(Session.enter_audit, or_callees=True)
