"""What flowed through each rank in a step, in the order in which it was computed."""

from typing import NamedTuple

import numpy as np

from trainvitals.protocol import frames, summary
from trainvitals.protocol.summary import Floats, Indices
from trainvitals_daemon.merge.index import TENSOR, TensorIndex
from trainvitals_daemon.merge.scalars import RankStep

FORWARD, BACKWARD, OWN_GRADIENT, GRADIENT = range(4)
# With the words that go before a tensor's name.
SIGNALS = {
    "activation_input": (FORWARD, "the input of"),
    "activation": (FORWARD, "the output of"),
    "residual": (FORWARD, "the residual stream after"),
    "activation_grad": (BACKWARD, "the gradient at the output of"),
    "grad_local": (OWN_GRADIENT, "the unreduced gradient of"),
    "grad": (GRADIENT, "the gradient of"),
}


class Flow(NamedTuple):
    tensors: Indices
    # FORWARD and so on.
    kinds: Indices
    # Root mean squares: infinite if any element is not finite, and NaN if unknown.
    sizes: Floats
    # -1 where there was one forward, or it is not known.
    micro_batches: Indices

    def sizes_by_tensor(self, index: TensorIndex) -> Floats:
        sizes = np.full(len(index.keys), np.nan)
        np.fmax.at(sizes, self.tensors, self.sizes)
        return sizes


def sizes_of(records: Floats) -> Floats:
    return np.where(records[:, summary.NONFINITE] > 0, np.inf, summary.rms(records))


def flow_of(rank: RankStep, index: TensorIndex) -> Flow:
    kind_of = np.array([SIGNALS.get(signal, (-1,))[0] for signal in index.signals], dtype=np.int64)
    parts = []
    for item in rank.items:
        tensors = item.identities()[:, TENSOR]
        kinds = kind_of[index.signal_of[tensors]]
        sizes = sizes_of(item.records())
        packed = item.frame.micro_batches
        numbers = np.frombuffer(packed, "<i4") if packed else np.full(len(tensors), frames.POOLED)
        kept = (kinds >= 0) & (index.micro_batch_of[tensors] == frames.POOLED)
        parts.append([column[kept] for column in (tensors, kinds, sizes, numbers)])
    return Flow(*map(np.concatenate, zip(*parts, strict=True)))
