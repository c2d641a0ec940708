"""The `update` signal. It needs the weights from before the step, so a large model's are sampled."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.trainee import Stepping, Trainee
from trainvitals.kernels.pieces import at_least_single, stride_for
from trainvitals.kernels.summarise import is_gapless, is_real
from trainvitals.layouts import dtensor
from trainvitals.layouts.holding import Holding
from trainvitals.signals.collector import Collector
from trainvitals.structure.sites import Site

SIGNAL = "update"
# For each optimizer: 8 MB of float32, and twice that while the change is worked out.
MAX_ELEMENTS = 1 << 21


class _Sample(NamedTuple):
    holding: Holding
    entry: int
    stride: int


class Update(Collector):
    signals = (SIGNAL,)

    def arrange(self, sites: Sequence[Site]) -> None:
        # A plan holds the parameters, so it must go with their optimizer.
        self._plans: WeakKeyDictionary[Trainee, list[_Sample]] = WeakKeyDictionary()

    @guarded(SIGNAL)
    def before_step(self, stepping: Stepping) -> None:
        alike = defaultdict(list)
        for sample in self._plan(stepping.trainee):
            if is_real(values := _elements(sample.holding)):
                alike[values.dtype, values.device].append(sample)
        with torch.no_grad():
            stepping.kept[SIGNAL] = [(samples, _joined(samples)[0]) for samples in alike.values()]

    @guarded(SIGNAL)
    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        # Each of two optimizers that share a parameter would see only its own part of the change.
        is_shared = stepping.trainee.shares_parameters and len(self.session.roster.active()) > 1
        if is_shared or SIGNAL not in stepping.kept:
            return
        for samples, before in stepping.kept.pop(SIGNAL):
            with torch.no_grad():
                after, lengths = _joined(samples)
            changes = at_least_single(after).sub_(before).split_with_sizes(lengths)
            entries = [sample.entry for sample in samples]
            draft.measurements.append(self.session.meter.measure(SIGNAL, entries, changes))
        draft.signals.add(SIGNAL)

    def _plan(self, trainee: Trainee) -> list[_Sample]:
        if trainee not in self._plans:
            holdings = [holding for holding in trainee.chosen if not holding.silent]
            limit = _fair_share([holding.elements for holding in holdings])
            self._plans[trainee] = [self._sample(holding, limit) for holding in holdings]
        return self._plans[trainee]

    def _sample(self, holding: Holding, limit: int) -> _Sample:
        """The stride follows from the whole parameter, so that all its shards are sampled alike."""
        stride = stride_for(holding.elements, limit)
        entry = holding.entry(SIGNAL)._replace(sampled_from=holding.elements * (stride > 1))
        return _Sample(holding, self.session.meter.manifest.id_of(entry), stride)


def _fair_share(sizes: list[int]) -> int:
    """The most elements to take from any one tensor."""
    limit, array = MAX_ELEMENTS, np.array(sizes)
    while limit > 1 and np.minimum(array, limit).sum() > MAX_ELEMENTS:
        limit //= 2
    return limit


def _elements(holding: Holding) -> Tensor:
    return dtensor.local(holding.cut(holding.tensor))


def _joined(samples: list[_Sample]) -> tuple[Tensor, list[int]]:
    """A copy. No view is kept: an optimizer may give a parameter new memory, and count on freeing the old."""
    views = [_strided(_elements(sample.holding), sample.stride) for sample in samples]
    return torch.cat(views), [view.numel() for view in views]


def _strided(values: Tensor, stride: int) -> Tensor:
    if values.is_contiguous() or is_gapless(values):
        return values.as_strided((-(-values.numel() // stride),), (stride,))
    return values.reshape(-1)[::stride]
