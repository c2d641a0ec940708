"""The `grad` signal, read after reduction and before any clipping.

A known clipper's entry is the right moment. Without one, gradients are read when the step's last
backward returns, if that leaves them reduced. Otherwise they are read at the optimizer, and a few
elements kept from the end of backward let the daemon undo a hand-written rescaling.
"""

import weakref
from dataclasses import dataclass, field

import numpy as np
import torch

from trainvitals import private
from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft, LateRead
from trainvitals.cycle.measurement import Scaled
from trainvitals.cycle.trainee import Trainee
from trainvitals.kernels.reading import Reading, snapshot
from trainvitals.layouts import dtensor
from trainvitals.layouts.holding import Holding
from trainvitals.signals.meter import Meter, Taken

_WITNESSES = 8
_WITNESS_ELEMENTS = 256


@dataclass
class _Progress:
    """One optimizer's, since it last stepped."""

    expected_backwards: int = 1
    # In a row, up to the last one.
    clipped_steps: int = 0
    was_cleared: bool = False
    had_gradient: Holding | None = None
    # Once gradients were cleared: that one's memory and version, as the latest backward left them.
    left: tuple[int, int] | None = None
    backwards: int = 0
    at_clipper: bool = False
    taken: Taken | None = None
    witnesses: list[tuple[Holding, Scaled]] = field(default_factory=list)


class Gradients:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._progress: weakref.WeakKeyDictionary[Trainee, _Progress] = weakref.WeakKeyDictionary()

    def keep_only(self, active: list[Trainee]) -> None:
        """What was read for an idle optimizer would be stale by the time it steps."""
        for trainee in [trainee for trainee in self._progress if trainee not in active]:
            del self._progress[trainee]

    @guarded("grad")
    def before_backward(self, trainee: Trainee) -> bool:
        """Whether the script has cleared what an earlier backward of this step left."""
        progress = self._of(trainee)
        cleared = progress.had_gradient is not None and progress.had_gradient.current_gradient() is None
        progress.was_cleared |= cleared
        return cleared

    @guarded("grad")
    def after_backward(self, trainee: Trainee, scale: Reading | None, reduced: bool) -> None:
        progress = self._of(trainee)
        progress.backwards += 1
        progress.at_clipper, progress.taken, progress.witnesses = False, None, []
        with_gradient = (held for held in reversed(trainee.holdings) if held.current_gradient() is not None)
        progress.had_gradient = next(with_gradient, None)
        progress.left = _contents(progress.had_gradient) if progress.was_cleared else None
        # Some scripts call the clipper only now and then, for the norm that it returns.
        if progress.clipped_steps > 1:
            return
        if reduced and not progress.was_cleared and progress.backwards >= progress.expected_backwards:
            taken = self._take(trainee, scale)
            # Some loops hand gradients to the optimizer's own copies only later.
            progress.taken = taken if taken.measurement.entries else None
        else:
            stride = max(len(trainee.holdings) // _WITNESSES, 1)
            chosen = trainee.holdings[::-stride][:_WITNESSES]
            progress.witnesses = [(holding, Scaled(_sample(holding), scale)) for holding in chosen]

    @guarded("grad")
    def is_as_backward_left_it(self, trainee: Trainee) -> bool:
        progress = self._of(trainee)
        left, now = progress.left, _contents(progress.had_gradient)
        # Unscaling writes to it.
        return (
            left is not None and now is not None and (left[0] == now[0] if trainee.unscaled else left == now)
        )

    @guarded("grad")
    def before_clip(self, trainee: Trainee, scale: Reading | None) -> None:
        progress = self._of(trainee)
        if not progress.at_clipper:
            progress.at_clipper, progress.taken = True, self._take(trainee, scale)

    @guarded("grad")
    def before_step(self, trainee: Trainee, scale: Reading | None) -> tuple[Taken, LateRead | None]:
        progress = self._of(trainee)
        clipped_steps = progress.clipped_steps + 1 if progress.at_clipper else 0
        # If the optimizer raises, the next backward must still see whether the gradients were cleared.
        self._progress[trainee] = _Progress(
            max(progress.backwards, 1), clipped_steps, had_gradient=progress.had_gradient
        )
        if progress.taken is not None:
            return progress.taken, None
        taken = self._take(trainee, scale)
        witnesses = [
            (self._meter.manifest.id_of(holding.entry("grad")), before, Scaled(after, scale))
            for holding, before in progress.witnesses
            if _length(after := _sample(holding)) == _length(before.reading)
        ]
        entries = taken.measurement.entries + [term.entry for term in taken.terms]
        return taken, LateRead(
            entries, witnesses, not trainee.reduced, progress.was_cleared
        ) if witnesses else None

    def _of(self, trainee: Trainee) -> _Progress:
        return self._progress.setdefault(trainee, _Progress())

    def _take(self, trainee: Trainee, scale: Reading | None) -> Taken:
        # Backward reaches the last parameters first.
        holdings = trainee.holdings[::-1]
        gradients, witness = [held.current_gradient() for held in holdings], self._meter.witness
        taken = self._meter.take("grad", trainee, holdings, gradients, scale)
        return taken._replace(proofs=witness(holdings, gradients, scale) or ()) if witness else taken


def add_gradients(draft: Draft, taken: Taken, late_read: LateRead | None) -> None:
    taken.add_to(draft)
    if late_read is not None:
        draft.late_reads.append(late_read)


def _contents(holding: Holding | None) -> tuple[int, int] | None:
    gradient = holding.current_gradient() if holding else None
    if gradient is None or gradient.is_sparse:
        return None
    return private.contents(dtensor.local(gradient))


def _sample(holding: Holding) -> Reading:
    gradient = holding.current_gradient()
    if gradient is not None and dtensor.share_of(gradient).terms == 1:
        local = dtensor.local(gradient)
        plain = local.layout is torch.strided and not (local.is_cpu and private.has_own_dispatch(local))
        if plain and local.is_floating_point() and local.is_contiguous():
            return snapshot(local.detach().view(-1)[:_WITNESS_ELEMENTS])
    return Reading(np.empty(0))


def _length(reading: Reading) -> int:
    return reading.on_device[0].numel() if reading.on_device else len(reading.value)
