"""Ranks that should hold the very same weights no longer do."""

from collections import Counter

import numpy as np

from trainvitals.protocol import frames, summary
from trainvitals.protocol.summary import Floats, Indices
from trainvitals_daemon.detectors.finding import UNSEEN, Culprit, Finding, Verdict, rank_list
from trainvitals_daemon.merge.index import SHARD, TENSOR
from trainvitals_daemon.merge.partial import RankFrame
from trainvitals_daemon.merge.step import MergedStep

# Between two replicas, the one that has moved this much further since they last agreed is at fault.
_FURTHER = 10
_SIZES = [summary.M2, summary.MIN, summary.MAX]


class ReplicaDivergence:
    kind = "replica_divergence"
    follows = ()

    def __init__(self) -> None:
        # The pieces whose replicas have been seen to agree, in order; and the last step on which all did.
        self._agreed = np.empty(0, np.int64)
        self._last_agreement: list[RankFrame] = []

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        items = [item for rank in merged.ranks for item in rank.items if item.frame.fingerprints]
        if len({item.rank for item in items}) < 2 or merged.tensors is None:
            return UNSEEN
        pieces, sums, ranks = _sorted_copies(items)
        starts = summary.run_starts(pieces)
        if len(starts) == len(pieces):
            return UNSEEN
        differs = np.maximum.reduceat(sums, starts) != np.minimum.reduceat(sums, starts)
        if not all(item.place.uniform for item in items):
            # They may be shards that nobody declared. Those of a constant agree too.
            weights = merged.tensors.where(merged.tensors.records[:, summary.M2] > 0).ids
            agree = (
                ~differs & (np.diff(starts, append=len(pieces)) > 1) & np.isin(pieces[starts] >> 40, weights)
            )
            self._agreed = np.union1d(self._agreed, pieces[starts[agree]])
            differs &= np.isin(pieces[starts], self._agreed)
        if not differs.any():
            self._last_agreement = items
            return None
        piece, tensors = int(pieces[starts[differs.argmax()]]), np.unique(pieces[starts[differs]] >> 40)
        copies = dict(zip(ranks[pieces == piece].tolist(), sums[pieces == piece].tolist(), strict=True))
        name, (odd, is_sure) = merged.tensors.index.name(piece >> 40), self._odd_ones(piece, copies, items)
        where = (
            f"on {rank_list(odd)} differs from its replicas"
            if is_sure
            else f"differs between {rank_list(odd)}"
        )
        others = len(tensors) - 1
        message = f"{name} {where}" + f", and so {'do' if others > 1 else 'does'} {others} more" * bool(
            others
        )
        return Finding("critical", message, Culprit(name, odd[0] if is_sure and len(odd) == 1 else None))

    def _odd_ones(
        self, piece: int, copies: dict[int, float], items: list[RankFrame]
    ) -> tuple[list[int], bool]:
        (common, most), (_, second) = Counter(copies.values()).most_common(2)
        if most > second:
            return [rank for rank, checksum in copies.items() if checksum != common], True
        with np.errstate(all="ignore"):
            moves = {
                it: np.abs(_sizes(items, it, piece) - _sizes(self._last_agreement, it, piece))
                for it in copies
            }
        for rank, move in moves.items():
            rest = np.max([other for each, other in moves.items() if each != rank], axis=0)
            if move[0] > _FURTHER * rest[0] and (move >= rest).all():
                return [rank], True
        return list(copies), False


def _sorted_copies(items: list[RankFrame]) -> tuple[Indices, Floats, Indices]:
    """Each checksum with its piece and rank. Of a rank that gave two for a piece, the last stands."""
    pieces = np.concatenate([_pieces(item, item.frame.fingerprinted) for item in items])
    sums = np.concatenate([frames.floats(item.frame.fingerprints) for item in items])
    ranks = np.repeat([item.rank for item in items], [len(item.frame.fingerprinted) // 4 for item in items])
    order = np.argsort(pieces, kind="stable")
    is_last = np.append((np.diff(pieces[order]) != 0) | (np.diff(ranks[order]) != 0), True)
    return pieces[order[is_last]], sums[order[is_last]], ranks[order[is_last]]


def _pieces(item: RankFrame, entries: bytes) -> Indices:
    """Tensor, shard and place among tensor-parallel peers, which compute their copies apart."""
    rows = item.manifest[frames.entry_ids(entries)].astype(np.int64)
    return rows[:, TENSOR] << 40 | rows[:, SHARD] << 20 | (item.rank - item.place.data_index) % (1 << 20)


def _sizes(items: list[RankFrame], rank: int, piece: int) -> Floats:
    """NaN where another node's daemon has merged the rank's record away."""
    for item in (item for item in reversed(items) if item.rank == rank):
        for record in item.records()[_pieces(item, item.frame.entries) == piece]:
            return np.where(record[summary.NONFINITE] > 0, np.inf, record[_SIZES])
    return np.full(len(_SIZES), np.nan)
