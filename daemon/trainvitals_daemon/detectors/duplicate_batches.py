"""Data-parallel ranks are fed the same samples."""

from collections import defaultdict

from trainvitals_daemon.detectors.finding import UNSEEN, Culprit, Finding, Verdict, critical_if, rank_list
from trainvitals_daemon.detectors.track import SUSTAINED, Streak
from trainvitals_daemon.merge.scalars import RankStep
from trainvitals_daemon.merge.step import MergedStep


class DuplicateBatches:
    kind = "duplicate_batches"
    follows = ()

    def __init__(self) -> None:
        self._streak = Streak()

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        # Tensor-parallel peers share a data index. In a layout that is not understood, any rank may be one.
        is_understood = merged.row.get("grad_norm") is not None or all(
            it.place.uniform for it in merged.ranks
        )
        fed = {
            it.place.data_index: it for it in reversed(merged.ranks) if min(it.place.stages, default=0) <= 0
        }
        alike: dict[int, list[RankStep]] = defaultdict(list)
        for _, rank in sorted(fed.items()):
            if rank.batch_fingerprint is not None:
                alike[rank.batch_fingerprint].append(rank)
        if sum(map(len, alike.values())) < 2 or not is_understood:
            return UNSEEN
        largest = max(alike.values(), key=len)
        # A sampler pads an epoch's last batch with repeats.
        streak, since = self._streak.count(merged.step, is_revision, len(largest) > 1)
        if streak < SUSTAINED:
            return None
        message = f"{rank_list([rank.number for rank in largest])} are fed the same batches"
        # A model may split one batch among context-parallel ranks itself, which the probe cannot see.
        is_certain = len({rank.loss for rank in largest}) == 1
        message += "" if is_certain else ", although their losses differ"
        return Finding(critical_if(is_certain), message, Culprit(phase="data"), since)
