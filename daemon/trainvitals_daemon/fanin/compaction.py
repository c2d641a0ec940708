"""Shrinks a step's frames to what a daemon that has the other ranks' too needs, losing nothing.

Parameters' records and all vectors move into one further frame, the carrier. Replicas are dropped there,
and shards merged only in aligned runs of a power of two. Two such runs are either nested or apart, so
the runs of any set of nodes give each shard exactly once. Each rank keeps its own activations and scalars.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from trainvitals.protocol import frames, summary
from trainvitals.protocol.summary import Floats, Indices, Mask
from trainvitals_daemon.merge.index import COLUMNS, PER_RANK_SIGNAL, SHARD, SHARDS, SPAN, TENSOR, TensorIndex
from trainvitals_daemon.merge.partial import PartialStep, RankFrame
from trainvitals_daemon.merge.pieces import arrange
from trainvitals_daemon.merge.vectors import Said, collect, distinct
from trainvitals_daemon.signals.tables import DIGESTS, is_additive


def compact(items: Sequence[RankFrame], index: TensorIndex) -> list[RankFrame]:
    """The frames, thinned, and then the carrier."""
    by_rank = PartialStep.of(items).by_rank()
    rows = [(item.identities(), item.records()) for item in items]
    movable = _can_move(by_rank)
    moved = [
        movable & (it[:, SHARDS] > 0) & ~index.is_signal(it[:, TENSOR], PER_RANK_SIGNAL) for it, _ in rows
    ]
    identity, records = (
        np.concatenate([row[column][mask] for row, mask in zip(rows, moved, strict=True)])
        for column in (0, 1)
    )
    identity, records = _merged(identity.astype(np.int64), records.astype(np.float64))
    vectors = list(_vectors(collect(index, by_rank, DIGESTS), index))
    manifest = np.concatenate(
        [identity, np.array([row for row, _ in vectors], np.int64).reshape(-1, COLUMNS)]
    )
    thinned = [_thinned(item, ~mask) for item, mask in zip(items, moved, strict=True) if not item.is_carrier]
    if not len(manifest):
        return thinned
    first = min((item for item in thinned if item.batch is not None), key=lambda item: item.rank)
    frame = frames.StepFrame(first.frame.process, first.frame.sequence, first.frame.step, first.frame.time)
    frame.entries, frame.records = (
        frames.pack_entry_ids(np.arange(len(identity))),
        frames.pack_floats(records),
    )
    frame.vectors = [
        frames.Vector(len(identity) + at, frames.pack_floats(it)) for at, (_, it) in enumerate(vectors)
    ]
    return [*thinned, replace(first, frame=frame, manifest=manifest, is_carrier=True)]


def _can_move(by_rank: dict[int, list[RankFrame]]) -> bool:
    """Not gradients that need every rank to be put right, nor parameters that a rank read twice."""
    for items in by_rank.values():
        if any(item.frame.late_reads or item.frame.summands for item in items):
            return False
        read = [it.identities() for it in items if it.frame.entries and not it.is_carrier]
        if len(read) > 1:
            tensors = np.concatenate([rows[rows[:, SHARDS] > 0, TENSOR] for rows in read])
            if len(np.unique(tensors)) < len(tensors):
                return False
    return True


def _thinned(item: RankFrame, kept: Mask) -> RankFrame:
    frame = item.frame
    if kept.all() and not frame.vectors:
        return item
    numbers = np.frombuffer(frame.micro_batches, "<i4")
    frame = msgspec.structs.replace(
        frame,
        entries=frames.pack_entry_ids(frames.entry_ids(frame.entries)[kept]),
        records=frames.pack_floats(item.records()[kept]),
        micro_batches=numbers[kept].tobytes() if len(numbers) else b"",
        vectors=[],
    )
    # The receiver fills the batch in.
    return replace(item, frame=frame, digested=[], batch=frozenset())


def _merged(identity: Indices, records: Floats) -> tuple[Indices, Floats]:
    if not len(records):
        return identity, records
    pieces = arrange(identity, records, np.zeros(len(records), np.int64))
    # Where replicas disagree the root must see it, so those tensors go as they are.
    is_disputed = np.isin(pieces.identity[:, TENSOR], pieces.identity[pieces.conflicting, TENSOR])
    kept = pieces.counted | is_disputed
    identity, records, is_disputed = pieces.identity[kept], pieces.records[kept], is_disputed[kept]
    while True:
        left, right = identity[:-1], identity[1:]
        pairs = np.flatnonzero(
            (left[:, TENSOR] == right[:, TENSOR])
            & (left[:, SPAN] == right[:, SPAN])
            & (left[:, SHARD] % (2 * left[:, SPAN]) == 0)
            & (left[:, SHARD] + left[:, SPAN] == right[:, SHARD])
            & ~is_disputed[1:]
        )
        if not len(pairs):
            return identity, records
        identity[pairs, SPAN] *= 2
        starts = np.delete(np.arange(len(identity)), pairs + 1)
        identity, records, is_disputed = (
            identity[starts],
            summary.merge_runs(records, starts),
            is_disputed[starts],
        )


def _vectors(
    said: dict[int, dict[int, dict[int, Said]]], index: TensorIndex
) -> Iterator[tuple[list[int], Floats]]:
    for tensor, by_shard in said.items():
        pooled = []
        for shard, by_rank in by_shard.items():
            first, (vectors, agree) = next(iter(by_rank.values())), distinct(by_rank)
            # Replicas that disagree go as a shard of more than there can be, so that they are never whole.
            shards = max(said.shards for said in by_rank.values()) if agree else frames.MAX_RANKS
            if not (first.shards or first.maybe_split):
                pooled += vectors
            else:
                yield from (([tensor, shard, shards, first.maybe_split, 1], it) for it in vectors)
        # No other rank has the samples that these were fed.
        if is_additive(index.keys[tensor].signal) and len({len(it) for it in pooled}) == 1:
            pooled = [np.sum(pooled, axis=0)]
        yield from (([tensor, min(by_shard), 0, 0, 1], it) for it in pooled)
