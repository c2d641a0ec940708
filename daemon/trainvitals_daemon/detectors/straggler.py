"""One rank keeps the others waiting. All take equally long for a step, so their own work is compared."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from trainvitals.protocol.frames import OWN_PHASES, Phases
from trainvitals_daemon.detectors.finding import UNSEEN, Culprit, Finding, Verdict, critical_if
from trainvitals_daemon.detectors.track import SUSTAINED, Streak
from trainvitals_daemon.merge.scalars import RankStep
from trainvitals_daemon.merge.step import MergedStep

# What it adds to a step: in seconds, and as a share of the others' own work.
_SECONDS = 0.03
_SLOWER, _EXTREME = 0.25, 1.0
# Ranks on a CPU share its cores.
_SECONDS_ON_CPU, _SLOWER_ON_CPU = 0.1, 0.5
_IN_A_ROW, _CRITICAL = 5, 10


class _Lag(NamedTuple):
    share: float
    seconds: float
    rank: int
    phase: str


class Straggler:
    kind = "straggler"
    follows = ()

    def __init__(self) -> None:
        self._streak = Streak()
        self._rank: int | None = None
        self._least_share = 0.0

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        stages = defaultdict(list)
        for rank in merged.ranks:
            if rank.phases is not None:
                stages[rank.place.stages].append(rank)
        groups = [ranks for ranks in stages.values() if len(ranks) > 1]
        compiled = any(item.frame.compiled for rank in merged.ranks for item in rank.items)
        if not groups or compiled or not self._streak.is_new(merged.step, is_revision):
            return UNSEEN
        lag = max(filter(None, map(_lag, groups)), default=None)
        if lag is None or lag.rank != self._rank:
            self._streak.length, self._rank, self._least_share = 0, lag and lag.rank, np.inf
        streak, since = self._streak.count(merged.step, is_revision, lag is not None)
        if lag is None:
            return None
        self._least_share = min(self._least_share, lag.share)
        if streak < (SUSTAINED if self._least_share >= 2 * _EXTREME else _IN_A_ROW):
            return None
        return Finding(
            critical_if(streak >= _CRITICAL and lag.share >= _EXTREME),
            f"rank {lag.rank} keeps the others waiting {lag.seconds * 1e3:,.0f} ms a step, in {lag.phase}",
            Culprit(rank=lag.rank, phase=lag.phase),
            since,
        )


def _lengths(ranks: list[RankStep], slowest: int) -> list[float]:
    """How many times each one's batch that rank had. A longer batch takes longer on a healthy device."""
    tokens = ranks[slowest].tokens or 0
    return [max(tokens / rank.tokens, 1) if rank.tokens else 1 for rank in ranks]


def _lag(ranks: list[RankStep]) -> _Lag | None:
    phases = np.array([rank.phases for rank in ranks])[:, :OWN_PHASES]
    own = phases.sum(1)
    slowest = int(own.argmax())
    if own[slowest] - own.min() < _SECONDS:
        return None
    # Not the median: where ranks share cores, half of them can be slow by turns.
    both = np.delete([own, own * _lengths(ranks, slowest)], slowest, axis=1)
    others, fair = np.quantile(both, 0.75, axis=1, method="higher").tolist()
    on_cpu = ranks[slowest].place.device == "cpu"
    seconds, slower = (_SECONDS_ON_CPU, _SLOWER_ON_CPU) if on_cpu else (_SECONDS, _SLOWER)
    if not own[slowest] - fair >= max(seconds, slower * fair) or others <= 0:
        return None
    phase = Phases._fields[int((phases[slowest] - np.median(np.delete(phases, slowest, 0), axis=0)).argmax())]
    return _Lag(own[slowest] / fair - 1, own[slowest] - others, ranks[slowest].number, phase)
