"""The `direction` signal. A vector is the elements, and those of them that agree and that oppose.

It is read before the step: afterwards the momentum holds this very gradient.
"""

import numpy as np
import torch
from torch import Tensor

from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.measurement import Measurement, Vectors
from trainvitals.cycle.trainee import Stepping
from trainvitals.kernels.pieces import pieces
from trainvitals.kernels.reading import fetched
from trainvitals.kernels.summarise import real_values
from trainvitals.layouts import dtensor
from trainvitals.signals.collector import Collector

SIGNAL = "direction"
_MOMENTA = ("exp_avg", "momentum_buffer")


class Direction(Collector):
    signals = (SIGNAL,)

    @guarded(SIGNAL)
    def before_step(self, stepping: Stepping) -> None:
        holdings, sizes, counts = [], [], []
        for held, state in zip(stepping.trainee.chosen, self.states_of(stepping), strict=True):
            momentum = held.values_of(next((state[key] for key in _MOMENTA if key in state), None))
            whole = None if momentum is None else held.current_gradient()
            gradient = (
                real_values(whole) if dtensor.share_of(whole) == dtensor.share_of(held.tensor) else None
            )
            if momentum is None or gradient is None:
                continue
            if (gradient.numel(), gradient.device) == (momentum.numel(), momentum.device):
                holdings.append(held)
                sizes.append(gradient.numel())
                counts.append(_signs(gradient.reshape(momentum.shape), momentum))
        reading = fetched(counts).joined([], lambda found: np.column_stack([sizes, found.reshape(-1, 2)]))
        stepping.kept[SIGNAL] = Measurement.of(Vectors(self.entries_of(SIGNAL, holdings), reading))

    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        if SIGNAL in stepping.kept:
            draft.measurements.append(stepping.kept[SIGNAL])
            draft.signals.add(SIGNAL)


def _signs(gradient: Tensor, momentum: Tensor) -> Tensor:
    # The product of the values themselves could underflow.
    products = (first.sign() * second.sign() for first, second in pieces([gradient, momentum]))
    return torch.stack([torch.stack([(it > 0).sum(), (it < 0).sum()]) for it in products]).sum(0)
