"""The `grad_local` signal: each rank's gradient just before a wrapper reduces it."""

import weakref
from collections import defaultdict
from functools import partial

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from trainvitals import notices
from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.measurement import Measurement
from trainvitals.cycle.trainee import Trainee
from trainvitals.kernels.reading import Reading
from trainvitals.layouts import dtensor
from trainvitals.layouts.holding import Holding
from trainvitals.layouts.world import rank_and_world_size
from trainvitals.signals.meter import Meter

SIGNAL = "grad_local"


class LocalGradients:
    """Its hooks exist only while a backward runs."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._handles: list[RemovableHandle] = []
        self._latest: weakref.WeakKeyDictionary[Trainee, dict[int, Measurement]] = weakref.WeakKeyDictionary()
        self._mixed: weakref.WeakSet[Trainee] = weakref.WeakSet()

    @guarded(SIGNAL)
    def before_backward(self, trainee: Trainee, scale: Reading | None) -> None:
        latest = self._latest.setdefault(trainee, {})
        targets = {holding: where.target() for holding, where in trainee.unreduced.items()}
        if trainee in self._mixed or (latest and any(target is None for target in targets.values())):
            latest.clear()
            self._mixed.add(trainee)
            notices.note("grad_local is empty in steps whose earlier micro-batches were already reduced.")
            return
        sharing = defaultdict(list)
        for holding, target in targets.items():
            if target is not None and target.requires_grad:
                sharing[target].append((holding, trainee.unreduced[holding].span))
        for target, members in sharing.items():
            hook = partial(self._accumulated, latest, members, scale)
            self._handles.append(target.register_post_accumulate_grad_hook(hook))

    @guarded(SIGNAL)
    def after_backward(self, trainee: Trainee, synchronised: bool) -> None:
        while self._handles:
            self._handles.pop().remove()
        reduced = synchronised and trainee.reduced and rank_and_world_size()[1] > 1
        if reduced and any(holding.current_gradient() is not None for holding in trainee.holdings):
            self._mixed.add(trainee)

    @guarded(SIGNAL)
    def after_step(self, trainee: Trainee, draft: Draft) -> None:
        self._mixed.discard(trainee)
        draft.measurements += self._latest.pop(trainee, {}).values()

    @guarded(SIGNAL)
    def _accumulated(
        self,
        latest: dict[int, Measurement],
        members: list[tuple[Holding, tuple[int, int] | None]],
        scale: Reading | None,
        target: Tensor,
    ) -> None:
        if target.grad is None:
            return
        gradient = dtensor.local(target.grad)
        rank = rank_and_world_size()[0]
        entries = [
            self._meter.manifest.id_of(held.entry(SIGNAL)._replace(shard=rank, shards=1))
            for held, _ in members
        ]
        pieces = [gradient if span is None else gradient.view(-1)[slice(*span)] for _, span in members]
        latest[id(target)] = self._meter.measure(SIGNAL, entries, pieces, scale)
