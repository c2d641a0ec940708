"""The logical tensors of a step: shards merged, replicas counted once, activations pooled."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from trainvitals.protocol import summary
from trainvitals.protocol.frames import NO_STAGE
from trainvitals.protocol.summary import COUNT, M2, NONFINITE, Floats, Indices, Mask
from trainvitals_daemon.merge.gather import Rows
from trainvitals_daemon.merge.index import (
    PER_RANK_SIGNAL,
    SHARDS,
    SPAN,
    TENSOR,
    TensorIndex,
)
from trainvitals_daemon.merge.pieces import agree, arrange

# Undoing hand-written clipping rounds a little differently on each stage.
_TIE_TOLERANCE = 1e-5
_SMALLEST_TIE = 64

DISAGREEMENT = (
    "ranks hold different values under one name ({signal} of {name}), so the global value stays empty. "
    "If they are shards, declare them: trainvitals.attach(model, shards=...)"
)


@dataclass(frozen=True)
class Tensors:
    index: TensorIndex
    ids: Indices
    # Of what was heard; with replicas that disagree, the lowest rank's.
    records: Floats
    # Whether the record is the whole logical tensor's.
    known: Mask
    # Also true if it shows only in a replica that `records` leaves out.
    has_nonfinite_gradient: bool = False

    def of_signal(self, signal: str) -> "Tensors":
        return self.where(self.index.is_signal(self.ids, signal))

    def where(self, mask: Mask) -> "Tensors":
        records = self.records.compress(mask, axis=0)
        return Tensors(self.index, self.ids[mask], records, self.known[mask], self.has_nonfinite_gradient)

    @np.errstate(all="ignore")
    def statistics(self, rows: Indices | slice = slice(None)) -> dict[str, Floats]:
        """The columns of `tensors`. What a sample cannot tell of the whole is NaN."""
        ids, figures = self.ids[rows], summary.statistics(self.records[rows])
        whole = self.index.sampled_from[ids]
        fraction = figures["count"] / np.where(whole > 0, whole, figures["count"])
        figures["sampled_fraction"] = np.where(figures["count"] == 0, 1, fraction)
        figures["norm"] = figures["norm"] / np.sqrt(fraction)
        for name in ("count", "zeros", "nonfinite", "min", "max"):
            figures[name] = np.where(whole > 0, np.nan, figures[name])
        weight_norms = np.full(len(self.index.keys) + 1, np.nan)
        weight_norms[self.ids[self.known]] = np.sqrt(summary.sum_of_squares(self.records[self.known]))
        figures["weight_norm"] = weight_norms[self.index.weight_of[ids]]
        return figures | {"weight_ratio": figures["norm"] / figures["weight_norm"]}


def merge_tensors(index: TensorIndex, rows: Rows, whole_signals: Collection[str], notes: set[str]) -> Tensors:
    """`whole_signals` are those that every rank of the job took."""
    if not len(rows.records):
        return Tensors(index, rows.identity[:, TENSOR], rows.records, rows.doubtful)
    order, identity, records, pieces, counted, conflicting = arrange(rows.identity, rows.records, rows.turn)
    tensors = summary.run_starts(identity[:, TENSOR])
    ids = identity[tensors, TENSOR]

    conflicting = np.logical_or.reduceat(conflicting, tensors)
    if conflicting.any():
        key = index.keys[ids[conflicting.argmax()]]
        notes.add(DISAGREEMENT.format(signal=key.signal, name=key.name))
    needed = identity[tensors, SHARDS]
    heard = np.add.reduceat(identity[pieces, SPAN], np.searchsorted(pieces, tensors))
    whole = np.array([name in whole_signals or name == PER_RANK_SIGNAL for name in index.signals])
    known = whole[index.signal_of[ids]] | ((needed > 0) & (heard >= needed))
    known &= ~(conflicting | np.logical_or.reduceat(rows.doubtful[order], tensors))

    nonfinite = index.is_signal(identity[records[:, NONFINITE] > 0, TENSOR], "grad").any()
    if not counted.all():
        identity, records = identity.compress(counted, axis=0), records.compress(counted, axis=0)
    merged = summary.merge_runs(records, summary.run_starts(identity[:, TENSOR]))
    result = Tensors(index, ids, merged, known & ~np.isnan(merged[:, COUNT]), bool(nonfinite))
    return _pool_cycles(_without_ties(result))


def _without_ties(tensors: Tensors) -> Tensors:
    """A weight tied across pipeline stages gets the very same gradient on each. It counts once."""
    keys = tensors.index.keys
    if keys[tensors.ids[0]].stage == NO_STAGE:
        return tensors
    gradients = tensors.of_signal("grad")
    telling = gradients.where((gradients.records[:, M2] > 0) & (gradients.records[:, COUNT] >= _SMALLEST_TIE))
    order = np.argsort(telling.records[:, M2])
    ids, records = telling.ids[order], telling.records[order]
    like_previous = np.append(False, agree(records[1:], records[:-1], _TIE_TOLERANCE))
    copies = set()
    for group in np.split(ids, np.flatnonzero(~like_previous)) if like_previous.any() else ():
        members = sorted((keys[tensor].stage, keys[tensor].name) for tensor in group)
        copies |= {member for member in members if member[0] != members[0][0]}
    if not copies:
        return tensors
    kept = [
        key.rank is not None or (key.stage, key.name) not in copies
        for key in map(keys.__getitem__, tensors.ids)
    ]
    return tensors.where(np.array(kept))


def _pool_cycles(tensors: Tensors) -> Tensors:
    """Adds the row that pools a module's calls. One that ran once per forward keeps only that row."""
    index, ids = tensors.index, tensors.ids
    pools, cycles = index.pool_of[ids], index.cycle_of[ids]
    pooled_ids, pooled = summary.merge_by_key(pools, tensors.records)
    known = (
        ~np.isin(pooled_ids, pools[~tensors.known])
        if not tensors.known.all()
        else tensors.known[: len(pooled)]
    )
    if cycles.max() > 0:
        looped = np.isin(pools, pools[cycles > 0]) & (cycles >= 0)
        pooled_ids = np.concatenate([pooled_ids, ids[looped]])
        pooled = np.concatenate([pooled, tensors.records[looped]])
        known = np.concatenate([known, tensors.known[looped]])
    return Tensors(index, pooled_ids, pooled, known, tensors.has_nonfinite_gradient)
