"""The `spectrum` signal: power iteration on WᵀW, in Lanczos's form, which keeps what each step found.

A vector is the squared Frobenius norm, and then each step's two entries of a tridiagonal matrix, whose
largest eigenvalue the daemon finds. Plain power iteration needs hundreds of steps for as many digits.
"""

import torch
from torch import Tensor

from trainvitals import devices, notices, private
from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.measurement import Measurement, Vectors
from trainvitals.cycle.trainee import Stepping
from trainvitals.kernels.pieces import at_least_single
from trainvitals.kernels.reading import fetched
from trainvitals.signals.collector import Collector

SIGNAL = "spectrum"
_STEPS = 32
_SHARDED = "`spectrum` leaves out sharded and flattened parameters, which would need collectives."


class Spectrum(Collector):
    signals = (SIGNAL,)

    @guarded(SIGNAL)
    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        results = {}
        for held in stepping.trainee.chosen:
            if held.shards > 1 or held.span is not None:
                notices.note(_SHARDED)
            elif (matrix := held.values_of(held.tensor)) is not None and matrix.dim() == 2 and matrix.numel():
                with private.no_autocast():
                    results[held] = _iterate(matrix)
        vectors = Vectors(self.entries_of(SIGNAL, list(results)), fetched(list(results.values())))
        draft.measurements.append(Measurement.of(vectors))
        draft.signals.add(SIGNAL)


def _iterate(matrix: Tensor) -> Tensor:
    width = matrix.shape[1]
    # Half precision is widened a slab at a time.
    slabs = matrix.split(max(devices.batch_elements(matrix.device) // width, 1))
    squares = torch.stack([at_least_single(slab).square().sum() for slab in slabs]).sum()
    # A chirp is as good a start as a random vector, and needs no generator.
    vector = torch.arange(1, width + 1, dtype=squares.dtype, device=matrix.device).square_().sin_()
    vector /= torch.linalg.vector_norm(vector)
    # In this unit, a norm's fourth powers of the weights neither underflow nor overflow.
    unit = squares.clamp(min=1e-37)
    found: list[Tensor] = []
    carried = torch.zeros_like(vector)
    for _ in range(_STEPS):
        scaled = vector / unit
        for slab in map(at_least_single, slabs):
            carried.addmv_(slab.mT, slab.mv(scaled))
        along = carried.dot(vector)
        across = torch.linalg.vector_norm(carried.addcmul_(vector, along, value=-1))
        found += (along, across)
        vector, carried = carried.div_(across.clamp(min=1e-30)), vector.mul_(-across)
    return torch.cat([squares[None], torch.stack(found) * unit])
