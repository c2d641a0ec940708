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
from trainvitals.cycle.draft import Draft, LateRead, Scaled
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
    expects_clipper: bool = False
    backwards: int = 0
    at_clipper: bool = False
    taken: Taken | None = None
    witnesses: list[tuple[Holding, Scaled]] = field(default_factory=list)


class Gradients:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._progress: weakref.WeakKeyDictionary[Trainee, _Progress] = weakref.WeakKeyDictionary()

    @guarded("grad")
    def after_backward(self, trainee: Trainee, scale: Reading | None, reduced: bool) -> None:
        progress = self._of(trainee)
        progress.backwards += 1
        progress.at_clipper, progress.taken, progress.witnesses = False, None, []
        if progress.expects_clipper:
            return
        if reduced and progress.backwards >= progress.expected_backwards:
            taken = self._take(trainee, scale)
            # Some loops hand gradients to the optimizer's own copies only later.
            progress.taken = taken if taken.measurement.entries else None
        else:
            stride = max(len(trainee.holdings) // _WITNESSES, 1)
            chosen = trainee.holdings[::-stride][:_WITNESSES]
            progress.witnesses = [(holding, Scaled(_sample(holding), scale)) for holding in chosen]

    @guarded("grad")
    def before_clip(self, trainee: Trainee, scale: Reading | None) -> None:
        progress = self._of(trainee)
        if not progress.at_clipper:
            progress.at_clipper, progress.taken = True, self._take(trainee, scale)

    @guarded("grad")
    def before_step(self, trainee: Trainee, scale: Reading | None) -> tuple[Taken, LateRead | None]:
        progress = self._of(trainee)
        self._progress[trainee] = _Progress(max(progress.backwards, 1), progress.at_clipper)
        if progress.taken is not None:
            return progress.taken, None
        taken = self._take(trainee, scale)
        witnesses = [
            (self._meter.manifest.id_of(holding.entry("grad")), before, Scaled(after, scale))
            for holding, before in progress.witnesses
            if _length(after := _sample(holding)) == _length(before.reading)
        ]
        entries = taken.measurement.entries + [term.entry for term in taken.terms]
        return taken, LateRead(entries, witnesses, not trainee.reduced) if witnesses else None

    def _of(self, trainee: Trainee) -> _Progress:
        return self._progress.setdefault(trainee, _Progress())

    def _take(self, trainee: Trainee, scale: Reading | None) -> Taken:
        # Backward reaches the last parameters first.
        holdings = trainee.holdings[::-1]
        return self._meter.take("grad", trainee, holdings, [held.current_gradient() for held in holdings], scale)


def add_gradients(draft: Draft, taken: Taken, late_read: LateRead | None) -> None:
    taken.add_to(draft)
    if late_read is not None:
        draft.late_reads.append(late_read)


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
