"""Lays the records of a step's frames side by side, a row per rank and tensor."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainvitals.protocol import frames, summary
from trainvitals.protocol.summary import Floats, Indices, Mask
from trainvitals_daemon.merge.index import COLUMNS, SHARD, SHARDS, TENSOR, TensorIndex
from trainvitals_daemon.merge.partial import RankFrame
from trainvitals_daemon.merge.rescaling import Rescaling

RESCALED = (
    "gradients were changed between backward and the optimizer in a way that no one factor explains, "
    "so their values before clipping are unknown"
)


class Rows(NamedTuple):
    # TensorIndex.register's columns.
    identity: Indices
    records: Floats
    # Tells a rank's frames apart where their tensors pool rather than repeat.
    turn: Indices
    doubtful: Mask


def gather(
    index: TensorIndex, by_rank: Mapping[int, Sequence[RankFrame]], all_present: bool, notes: set[str]
) -> tuple[Rows, bool]:
    """Also whether any gradient was read only after the script had rescaled it."""
    was_rescaled = False
    rescaling = Rescaling([item for items in by_rank.values() for item in items])
    parts = [
        Rows(
            np.empty((0, COLUMNS), np.int64),
            np.empty((0, summary.WIDTH)),
            np.empty(0, int),
            np.empty(0, bool),
        )
    ]
    sums: dict[tuple[int, int], dict[int, tuple[RankFrame, frames.Summand, float | None]]] = defaultdict(dict)
    for items in by_rank.values():
        parts += (_rows(item, 0, []) for item in items if item.is_carrier)
        first_part = len(parts)
        own = (item for item in items if (item.frame.entries or item.frame.summands) and not item.is_carrier)
        for turn, item in enumerate(own):
            corrections = []
            for read in item.frame.late_reads:
                judgeable = all_present or not read.reduced_by_hand
                correction = rescaling.correction(item, read) if judgeable else None
                if judgeable and correction is None and read.assembled_by_hand:
                    correction = 1.0
                elif judgeable and correction is None:
                    notes.add(RESCALED)
                corrections.append((frames.entry_ids(read.entries), correction))
                was_rescaled |= correction != 1
            parts.append(_rows(item, turn, corrections))
            for summand in item.frame.summands:
                correction = next((factor for ids, factor in corrections if summand.entry in ids), 1.0)
                piece = tuple(item.manifest[summand.entry, [TENSOR, SHARD]])
                sums[piece].setdefault(summand.term, (item, summand, correction))
        if len(parts) > first_part + 1:
            parts[first_part:] = [_once_each(_joined(parts[first_part:]), index)]
    parts += (_sum_of(list(terms.values())) for terms in sums.values())
    return _joined(parts), was_rescaled


def _joined(parts: list[Rows]) -> Rows:
    return Rows(*map(np.concatenate, zip(*parts, strict=True)))


def _once_each(rows: Rows, index: TensorIndex) -> Rows:
    """Of a parameter that two optimizers share: the first gradient, and the last of the rest."""
    tensors = rows.identity[:, TENSOR]
    first, last = np.zeros((2, len(tensors)), bool)
    first[np.unique(tensors, return_index=True)[1]] = True
    last[::-1][np.unique(tensors[::-1], return_index=True)[1]] = True
    kept = (rows.identity[:, SHARDS] == 0) | np.where(index.is_signal(tensors, "grad"), first, last)
    return Rows(*(column[kept] for column in rows))


def _rows(item: RankFrame, turn: int, corrections: list[tuple[Indices, float | None]]) -> Rows:
    entries = frames.entry_ids(item.frame.entries)
    records = item.records()
    doubtful = np.zeros(len(entries), bool)
    for read_entries, correction in corrections:
        affected = np.isin(entries, read_entries)
        if correction is None:
            doubtful |= affected
        elif correction != 1:
            records = np.where(affected[:, None], summary.scaled(records, correction), records)
            if item.selection.zero_threshold:
                records[affected, summary.ZEROS] = np.nan
    identity = item.manifest.take(entries, axis=0)
    return Rows(identity, records, (identity[:, SHARDS] == 0) * turn, doubtful)


@np.errstate(all="ignore")
def _sum_of(terms: list[tuple[RankFrame, frames.Summand, float | None]]) -> Rows:
    item, first, correction = terms[0]
    record = summary.UNKNOWN
    if len(terms) == first.terms and len({len(summand.values) for _, summand, _ in terms}) == 1:
        total = np.sum([frames.floats(summand.values) for _, summand, _ in terms], axis=0)
        record = summary.of_values(total * (correction or 1))
    return Rows(item.manifest[[first.entry]], record[None], np.zeros(1, int), np.array([correction is None]))
