"""Measures tensors under their names and shard identities."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from trainvitals import notices
from trainvitals.cycle.draft import Draft, Measurement, Scaled, Term
from trainvitals.cycle.trainee import Trainee
from trainvitals.kernels.reading import Reading, snapshot
from trainvitals.kernels.summarise import Summariser
from trainvitals.layouts import dtensor
from trainvitals.layouts.holding import Holding
from trainvitals.protocol.frames import MAX_VALUES
from trainvitals.transport.manifest import Manifest

_PLAIN_TYPES = frozenset(dtensor.PLAIN_TYPES)


class Taken(NamedTuple):
    signal: str
    measurement: Measurement
    terms: list[Term]

    def add_to(self, draft: Draft) -> None:
        draft.measurements.append(self.measurement)
        draft.terms += self.terms
        draft.signals.add(self.signal)


class Meter:
    def __init__(self, fused: bool) -> None:
        self.manifest = Manifest()
        self.summarise = Summariser(fused)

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
            return Taken(signal, Measurement(usual[1], Scaled(self.summarise(tensors), scale)), [])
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
        return Taken(signal, Measurement(entries, Scaled(self.summarise(local_tensors), scale)), terms)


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
