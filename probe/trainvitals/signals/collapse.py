"""The `collapse` signal: the Gram matrix of a few tokens, from which the daemon works out their rank.

It is that of the centred rows and their mean. Centring afterwards would lose all the precision that
nearly equal rows have.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from trainvitals import devices, private
from trainvitals.boundary import guarded
from trainvitals.cycle.measurement import Measurement, Vectors
from trainvitals.cycle.passes import Visit
from trainvitals.kernels.pieces import spread_rows
from trainvitals.kernels.reading import Array, Reading
from trainvitals.kernels.summarise import real_values
from trainvitals.layouts import dtensor
from trainvitals.signals.collector import Collector
from trainvitals.structure.sites import Site

SIGNAL = "collapse"
ROWS = 64
# Samples wait to share their operations, but no longer than until they have this many elements.
_BATCH_ELEMENTS = 1 << 20


@dataclass
class _Waiting:
    alike: dict[object, list[tuple[int, Tensor]]] = field(default_factory=lambda: defaultdict(list))
    elements: int = 0


class Collapse(Collector):
    @guarded(SIGNAL)
    def sample(self, site: Site, visit: Visit, cycle: int, stream: Tensor) -> None:
        share = dtensor.share_of(stream)
        values = real_values(stream) if share.terms == 1 and not share.splits_last_dimension else None
        if values is None or values.dim() < 2 or not values.numel() > values.shape[-1] > 0:
            return
        if SIGNAL not in visit.kept:
            visit.kept[SIGNAL] = _Waiting() if self.session.passes.is_first(visit) else None
            visit.deferred.append(partial(self._multiply, visit))
        if waiting := visit.kept[SIGNAL]:
            rows = spread_rows(values.flatten(0, -2), ROWS).clone()
            waiting.alike[rows.shape, rows.dtype, rows.device].append(
                (self.entry_of(SIGNAL, site, cycle, stream), rows)
            )
            waiting.elements += rows.numel()
            if waiting.elements >= _BATCH_ELEMENTS:
                self._multiply(visit)

    @guarded(SIGNAL)
    def _multiply(self, visit: Visit) -> None:
        if not (waiting := visit.kept[SIGNAL]):
            return
        visit.kept[SIGNAL] = _Waiting()
        for group in waiting.alike.values():
            entries, samples = zip(*group, strict=True)
            reading = Reading.later(
                [_grams(samples).view(-1)], partial(_packed, len(samples), *samples[0].shape)
            )
            visit.samples.append(Measurement.of(Vectors(list(entries), reading, single=True)))


def _grams(samples: tuple[Tensor, ...]) -> Tensor:
    with private.no_autocast():
        rows = torch.stack(samples).to(devices.widest_float(samples[0].device))
        # No measure depends on the scale, and float32 must hold the squares.
        rows /= torch.maximum(rows.amax((1, 2), keepdim=True), -rows.amin((1, 2), keepdim=True)).clamp_(1e-37)
        # The mean of equal rows is rounded, but their differences from the first are exactly 0.
        first = rows[:, :1].clone()
        offset = rows.sub_(first).mean(1, keepdim=True)
        rows = torch.cat([rows.sub_(offset), first + offset], 1)
        return torch.bmm(rows, rows.mT).float()


def _packed(count: int, rows: int, width: int, arrays: list[Array]) -> Array:
    """For each matrix: the rows' width, and then its lower triangle."""
    return np.insert(arrays[0].reshape(count, -1).take(_triangle(rows + 1), axis=1), 0, width, axis=1)


@cache
def _triangle(side: int) -> Array:
    return np.flatnonzero(np.tri(side))
