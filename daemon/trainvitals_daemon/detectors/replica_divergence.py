"""Ranks that should hold the very same weights no longer do."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainvitals.protocol import frames, summary
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.detectors.finding import UNSEEN, Culprit, Finding, Verdict, rank_list
from trainvitals_daemon.merge.index import SHARD, TENSOR
from trainvitals_daemon.merge.scalars import RankStep
from trainvitals_daemon.merge.step import MergedStep

# Between two replicas, the one that has moved this much further since they last agreed is at fault.
_FURTHER = 10
_SIZES = [summary.M2, summary.MIN, summary.MAX]


class _Copy(NamedTuple):
    rank: int
    checksum: float
    record: Floats
    # Whether the layout says that it is a replica.
    is_declared: bool


class ReplicaDivergence:
    kind = "replica_divergence"
    follows = ()

    def __init__(self) -> None:
        # By tensor, shard and place among tensor-parallel peers: the record on which replicas last agreed.
        self._agreed: dict[tuple[int, int, int], Floats] = {}

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        groups = defaultdict(dict)  # type: ignore[var-annotated]
        for rank in merged.ranks:
            for key, copy in _copies(rank):
                groups[key][copy.rank] = copy
        compared = {key: list(copies.values()) for key, copies in groups.items() if len(copies) > 1}
        if not compared or merged.tensors is None:
            return UNSEEN
        differing = {}
        for key, copies in compared.items():
            first = copies[0]
            if all(copy.checksum == first.checksum for copy in copies):
                # Undeclared shards of a constant agree too.
                if first.record[summary.M2] > 0 or first.is_declared:
                    self._agreed[key] = first.record.copy()
            elif key in self._agreed or first.is_declared:
                differing[key] = copies
        if not differing:
            return None
        key = min(differing)
        name, (odd, is_sure) = merged.tensors.index.name(key[0]), self._odd_ones(key, differing[key])
        where = (
            f"on {rank_list(odd)} differs from its replicas"
            if is_sure
            else f"differs between {rank_list(odd)}"
        )
        others = len({tensor for tensor, *_ in differing}) - 1
        message = f"{name} {where}" + f", and so {'do' if others > 1 else 'does'} {others} more" * bool(
            others
        )
        return Finding("critical", message, Culprit(name, odd[0] if is_sure and len(odd) == 1 else None))

    def _odd_ones(self, key: tuple[int, int, int], copies: list[_Copy]) -> tuple[list[int], bool]:
        (common, most), (_, second) = Counter(copy.checksum for copy in copies).most_common(2)
        if most > second:
            return [copy.rank for copy in copies if copy.checksum != common], True
        if key in self._agreed:
            with np.errstate(all="ignore"):
                moves = [np.abs(copy.record - self._agreed[key])[_SIZES] for copy in copies]
                moves = [
                    move + np.where(copy.record[summary.NONFINITE], np.inf, 0)
                    for copy, move in zip(copies, moves, strict=True)
                ]
            for at, move in enumerate(moves):
                rest = np.max(moves[:at] + moves[at + 1 :], axis=0)
                if move[0] > _FURTHER * rest[0] and (move >= rest).all():
                    return [copies[at].rank], True
        return [copy.rank for copy in copies], False


def _copies(rank: RankStep) -> Iterator[tuple[tuple[int, int, int], _Copy]]:
    for item in (item for item in rank.items if item.frame.fingerprints):
        frame, place = item.frame, item.place
        records = dict(
            zip(
                frames.entry_ids(frame.entries).tolist(),
                frames.floats(frame.records).reshape(-1, summary.WIDTH),
                strict=True,
            )
        )
        entries = frames.entry_ids(frame.fingerprinted)
        pieces = item.manifest[entries][:, [TENSOR, SHARD]].tolist()
        for entry, (tensor, shard), checksum in zip(
            entries.tolist(), pieces, frames.floats(frame.fingerprints).tolist(), strict=True
        ):
            # Tensor-parallel peers compute their copies apart, and may round differently.
            key = tensor, shard, rank.number - place.data_index
            yield key, _Copy(rank.number, checksum, records.get(entry, summary.UNKNOWN), place.uniform)
