"""Measures tensors under their names and shard identities."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trainvitals import notices
from trainvitals.cycle.draft import Draft, Term
from trainvitals.cycle.measurement import Measurement, Scaled, Vectors
from trainvitals.cycle.trainee import Trainee
from trainvitals.kernels import counting
from trainvitals.kernels.reading import Array, Reading, fetched, snapshot
from trainvitals.kernels.summarise import Summariser, with_scales
from trainvitals.layouts import dtensor
from trainvitals.layouts.holding import Holding
from trainvitals.protocol import summary
from trainvitals.protocol.frames import MAX_VALUES
from trainvitals.protocol.proofs import Proof
from trainvitals.protocol.selection import Bins
from trainvitals.signals import histograms
from trainvitals.transport.manifest import Manifest

_PLAIN_TYPES = frozenset(dtensor.PLAIN_TYPES)


class Taken(NamedTuple):
    signal: str
    measurement: Measurement
    terms: list[Term]
    proofs: Sequence[Proof] = ()

    def add_to(self, draft: Draft) -> None:
        draft.measurements.append(self.measurement)
        draft.terms += self.terms
        draft.testimony.proofs += self.proofs
        draft.signals.add(self.signal)


class Meter:
    def __init__(self, fused: bool, zero_threshold: float) -> None:
        self.manifest = Manifest()
        self.summarise = Summariser(fused)
        self._zero_threshold = zero_threshold
        # By signal, on a step that takes histograms.
        self.bins: dict[str, Bins] = {}
        # On a step that takes evidence, it is shown the gradients too.
        self.witness: Callable[..., list[Proof] | None] | None = None

    def measure(
        self,
        signal: str,
        entries: list[int],
        tensors: Sequence[Tensor | None],
        scale: Reading | None = None,
        by_token: bool = False,
        known: Scaled | None = None,
    ) -> Measurement:
        """A record for each plain tensor, unless they are `known` from another signal."""
        if known is None:
            reading = self.summarise(tensors, by_token)
            if self._zero_threshold:
                reading = self._with_near_zeros(reading, tensors, scale)
            known = Scaled(reading, scale)
        vectors: tuple[Vectors, ...] = ()
        if signal in self.bins:
            vectors = histograms.of_tensors(self.manifest, self.bins[signal], entries, tensors, scale) or ()
        return Measurement(entries, known, vectors)

    def _with_near_zeros(
        self, reading: Reading, tensors: Sequence[Tensor | None], scale: Reading | None
    ) -> Reading:
        readable = with_scales(tensors, scale)

        def combine(records: Array, counts: Array) -> Array:
            records[:, summary.ZEROS] = np.nan
            records[list(readable), summary.ZEROS] = counts
            return records

        counts = [
            counting.near_zero(tensor, self._zero_threshold * factor) for tensor, factor in readable.values()
        ]
        return reading.joined([fetched(counts)], combine)

    def take(
        self,
        signal: str,
        trainee: Trainee,
        holdings: list[Holding],
        tensors: Sequence[Tensor | None],
        scale: Reading | None = None,
    ) -> Taken:
        """Measures, for each holding, a tensor such as its gradient. None means that there is none."""
        all_plain = _PLAIN_TYPES.issuperset(map(type, tensors))
        usual = trainee.usual_entries.get(signal)
        if all_plain and usual is not None and usual[0] == holdings:
            return Taken(signal, self.measure(signal, usual[1], tensors, scale), [])
        known = trainee.entries.setdefault(signal, {})
        entries, terms = [], []
        local_tensors: list[Tensor | None] = []
        for holding, tensor in zip(holdings, tensors, strict=True):
            if tensor is None or holding.silent:
                continue
            entry = known.get(id(holding))
            if entry is None:
                entry = known[id(holding)] = self.manifest.id_of(holding.entry(signal))
            local: Tensor | None = tensor
            if type(tensor) not in dtensor.PLAIN_TYPES:
                local = dtensor.local(tensor)
                if local is not tensor and dtensor.placements(tensor) != dtensor.placements(holding.tensor):
                    share = dtensor.share_of(tensor)
                    entry = self.manifest.id_of(
                        holding.entry(signal)._replace(shard=share.shard, shards=share.shards)
                    )
                    if share.terms > 1:
                        if _can_travel(local, share, holding):
                            terms.append(_term(entry, local, share, scale))
                            continue
                        local = None
            entries.append(entry)
            local_tensors.append(local)
        # Frozen weights must not be kept alive from here.
        if all_plain and len(entries) == len(holdings) == len(trainee.holdings):
            trainee.usual_entries[signal] = holdings, entries
        return Taken(signal, self.measure(signal, entries, local_tensors, scale), terms)


def _can_travel(local: Tensor, share: dtensor.Share, holding: Holding) -> bool:
    """Summaries of the terms of a sum say nothing about the sum, so small ones go as values."""
    if local.numel() <= MAX_VALUES and share.reduction in ("sum", "avg"):
        return True
    notices.note(
        f"{holding.name} has an unreduced DTensor gradient that is too large to send; it stays empty."
    )
    return False


def _term(entry: int, local: Tensor, share: dtensor.Share, scale: Reading | None) -> Term:
    values = local.detach() / share.terms if share.reduction == "avg" else local
    return Term(entry, share.term, share.terms, Scaled(snapshot(values), scale))
