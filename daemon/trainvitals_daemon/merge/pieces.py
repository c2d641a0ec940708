"""Sorts rows of records into the distinct pieces of each tensor, so that every element counts once."""

from typing import NamedTuple

import numpy as np

from trainvitals.protocol import summary
from trainvitals.protocol.summary import ABS_SUM, COUNT, M2, MAX, MEAN, MIN, NONFINITE, Floats, Indices, Mask
from trainvitals_daemon.merge.index import MAYBE_SPLIT, SHARD, SPAN, TENSOR

# Replicas computed apart may differ by a kernel's rounding. Copies of one all-reduce do not.
_REPLICA_TOLERANCE = 1e-3
_COPY_TOLERANCE = 1e-6


class Pieces(NamedTuple):
    """By tensor and shard. A run of shards that lies within a longer one is left out."""

    # Where each row was before.
    order: Indices
    identity: Indices
    records: Floats
    # The first row of each piece.
    starts: Indices
    # Which rows to merge, and which contradict the first of their piece.
    counted: Mask
    conflicting: Mask


def arrange(identity: Indices, records: Floats, turn: Indices) -> Pieces:
    first_shard, spans = identity[:, TENSOR] << 20 | identity[:, SHARD], identity[:, SPAN]
    # Only what is pooled has turns, and only what is not has spans, of which the longest goes first.
    piece = first_shard << 20 | ((1 << 18) - spans + turn)
    order = np.argsort(piece, kind="stable")
    starts = summary.run_starts(piece[order])
    if spans.max() > 1:
        begins, lengths = first_shard[order[starts]], spans[order[starts]]
        reach = np.maximum.accumulate(np.where(lengths > 1, begins + lengths, 0))
        if (is_nested := np.append(False, begins[1:] < reach[:-1])).any():
            order = order[np.repeat(~is_nested, np.diff(starts, append=len(order)))]
            starts = summary.run_starts(piece[order])
    identity, records = identity.take(order, axis=0), records.take(order, axis=0)
    return Pieces(
        order, identity, records, starts, *_count_replicas_once(records, identity[:, MAYBE_SPLIT] > 0, starts)
    )


def _count_replicas_once(records: Floats, maybe_split: Mask, pieces: Indices) -> tuple[Mask, Mask]:
    """Which rows to merge, and which contradict the first row of their piece."""
    counted = np.zeros(len(records), bool)
    counted[pieces] = True
    differs = np.zeros(len(records), bool)
    if len(pieces) == len(records):
        return counted, differs
    sizes = np.diff(pieces, append=len(records))
    first = np.repeat(records.take(pieces, axis=0), sizes, axis=0)
    if (other_bits := first.view(np.int64) != records.view(np.int64)).any():
        tolerance = np.where(maybe_split, _COPY_TOLERANCE, _REPLICA_TOLERANCE)
        differs = other_bits.any(1) & ~agree(first, records, tolerance)
    split = np.repeat(np.logical_or.reduceat(differs, pieces), sizes) & maybe_split
    if split.any():
        # Pieces of a constant, such as a zero-initialised output, agree too. They follow their neighbours.
        split |= maybe_split & (records[:, MIN] == records[:, MAX])
    return counted | split, differs & ~maybe_split & ~np.isnan(records[:, COUNT])


@np.errstate(all="ignore")
def agree(first: Floats, second: Floats, tolerance: Floats | float) -> Mask:
    size = np.maximum(np.abs(first[:, MIN]), np.abs(first[:, MAX]))
    typical = first[:, ABS_SUM] / first[:, COUNT]
    scales: dict[int, Floats | int] = {
        COUNT: 0,
        NONFINITE: 0,
        MEAN: typical,
        M2: first[:, M2],
        MIN: size,
        MAX: size,
    }
    close = [
        np.abs(first[:, field] - second[:, field]) <= tolerance * scale for field, scale in scales.items()
    ]
    return np.all(close, axis=0)  # type: ignore[no-any-return]
