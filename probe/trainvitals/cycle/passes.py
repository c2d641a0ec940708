"""Which forwards belong to a step.

What one outermost forward measures is held only by hooks on its graph, and joins the step when a
backward reaches it. Evaluation, generation and shape inference therefore never count.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from msgspec import Struct
from torch.nn import Module

from trainvitals import private
from trainvitals.boundary import guarded
from trainvitals.cycle.measurement import Forward, Measurement, Scaled, next_moment
from trainvitals.kernels.reading import Reading
from trainvitals.signals import inputs
from trainvitals.signals.nested import tensors_in, token_count
from trainvitals.structure.sites import Site

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

PART = "forward passes"
_MAX_LOOSE = 1 << 14


@dataclass(slots=True, eq=False)
class Visit:
    """One outermost call."""

    site: Site | None
    training: bool = False
    key: Forward | None = None
    tokens: int | None = None
    fingerprint: Reading | None = None
    reached: bool = False
    # The block whose call is under way.
    block: Site | None = None
    has_values: bool = False
    calls: dict[Site, int] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    # Those that count only if this turns out to be its model's first forward of the step.
    samples: list[Measurement] = field(default_factory=list)
    # What signals keep from one call to another, and the work that they put off until the last.
    kept: dict[object, Any] = field(default_factory=dict)
    deferred: list[Callable[[], object]] = field(default_factory=list)
    # Calls made without grad. Reentrant checkpointing gives them a graph when it runs them again.
    graphless: list[tuple[Site, int]] = field(default_factory=list)

    def count(self, site: Site) -> int:
        """The cycle of a call that did not pass through the patch of Module.__call__."""
        self.calls[site] = self.calls.get(site, 0) + 1
        return self.calls[site] - 1

    def finish(self) -> None:
        while self.deferred:
            self.deferred.pop()()
        self.kept.clear()


IGNORED = Visit(None)


class Call(Struct):
    """One call of a watched module. A Struct is made without running any Python."""

    site: Site
    visit: Visit
    cycle: int
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    training: bool = True
    output: Any = None
    # The output's record, once some signal has read it.
    record: Scaled | None = None


class _Thread(threading.local):
    visit: Visit | None = None


class Passes:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.thread = _Thread()
        # The forward that backward is now passing through.
        self.in_backward = Visit(None, reached=True)
        # Of the forwards that this backward has reached: the sites called, and their cycles without grad.
        self.seen: set[Site] = set()
        self.graphless: dict[Site, list[int]] = defaultdict(list)
        self._loose: Visit | None = None
        self._trains_in_eval_mode = True
        # Whether each forward since the last counted backward looked like training.
        self._forwards: set[bool] = set()
        self._after_evaluation = self._has_reached = False

    @guarded(PART)
    def enter(self, site: Site, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Visit:
        """For an outermost call. The caller keeps the result in `thread.visit` until it returns."""
        if not (module.training and torch.is_grad_enabled()):
            self._session.sender.poll()
            self._session.progress.show()
        if not (module.training or torch.is_grad_enabled()):
            self._session.journal.evaluates()
        if private.in_backward() or self._session.muted or private.is_tracing():
            return IGNORED
        # Validation that forgot no_grad must not claim the step's late logs.
        trains = torch.is_grad_enabled() and (module.training or self._trains_in_eval_mode)
        if trains and not self._session.follows_thread():
            return IGNORED
        self._after_evaluation = not trains
        if not torch.is_grad_enabled():
            return IGNORED
        self._forwards.add(trains)
        if trains:
            self._session.begin("forward")
        visit = Visit(site, module.training, (id(site), next_moment()), token_count(args, kwargs))
        if inputs.SIGNAL in self._session.panel.signals:
            visit.fingerprint = inputs.fingerprint((*args, *kwargs.values()))
        return visit

    @guarded(PART)
    def leave(self, visit: Visit, output: object) -> None:
        visit.finish()
        self._session.progress.leave()
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(partial(self._reached, visit))

    def is_first(self, visit: Visit) -> bool:
        """Whether no other forward of its model has joined the step yet."""
        return visit.key is None or all(
            key[0] != visit.key[0] for key in self._session.journal.draft.forwards
        )

    def takes_loose_values(self) -> bool:
        """Whether what the script hands over outside any forward belongs to training."""
        return not (self._after_evaluation or self._session.muted or private.in_backward())

    def is_evaluation(self) -> bool:
        """Attacks and saliency maps call backward on a model in eval mode."""
        return self._forwards == {False}

    def no_backward_counted(self) -> None:
        """An optimizer has stepped all the same, so what looked like evaluation was training."""
        if self.is_evaluation():
            self._trains_in_eval_mode = True
            self._forwards.clear()

    def before_backward(self) -> None:
        self._after_evaluation = False
        self._has_reached = False
        self._forwards.clear()
        self.graphless.clear()
        self.seen.clear()
        self.in_backward, self._loose = self._loose or Visit(None, reached=True), None

    def loose_visit(self) -> Visit:
        """For a compiled function that calls the model. It lasts until the next backward."""
        if self._loose is None or len(self._loose.measurements) > _MAX_LOOSE:
            self._session.begin("forward")
            self._loose = Visit(None, training=True, key=(0, next_moment()))
        return self._loose

    def commit(self, visit: Visit) -> bool:
        """False outside a backward that trains, such as a saliency map's autograd.grad."""
        if not self._session.backward_trains():
            return False
        if not self._has_reached:
            self._has_reached = True
            self._session.progress.reach_backward()
        if visit is IGNORED:
            return True
        self.in_backward = visit
        if not visit.reached:
            self._join_step(visit)
        return True

    def _join_step(self, visit: Visit) -> None:
        visit.finish()
        visit.reached = True
        self._trains_in_eval_mode = not visit.training
        draft = self._session.journal.draft
        for measurement in visit.measurements:
            measurement.forward = visit.key
        draft.measurements += visit.measurements
        if visit.samples and self.is_first(visit):
            draft.measurements += visit.samples
        visit.measurements, visit.samples = [], []
        self.seen.update(visit.calls)
        for site, cycle in visit.graphless:
            self.graphless[site].append(cycle)
        if visit.key is not None:
            draft.forwards[visit.key] = visit.tokens
        if visit.fingerprint is not None:
            draft.batches.append(visit.fingerprint)

    @guarded(PART)
    def _reached(self, visit: Visit, _gradients: object) -> None:
        self.commit(visit)
