"""A router sends nearly every token to the same few experts."""

from dataclasses import dataclass, field

import numpy as np

from trainvitals.protocol.summary import Floats
from trainvitals_daemon.detectors.finding import UNSEEN, Culprit, Finding, Verdict, critical_if
from trainvitals_daemon.detectors.track import SUSTAINED, Streak
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.signals.rows import best_known

# An expert is starved below this part of a fair share.
_STARVED = 0.05
# With fewer tokens per expert, chance starves some, so steps are added up first.
_FAIR_TOKENS = 16
_CRITICAL = 10
_MAX_ROUTERS = 1 << 14


@dataclass(slots=True)
class _Router:
    counts: Floats
    first_step: int
    streak: Streak = field(default_factory=Streak)
    starved: int = 0


class ExpertCollapse:
    kind = "expert_collapse"
    follows = ("nonfinite", "divergence", "representation_collapse")

    def __init__(self) -> None:
        self._routers: dict[tuple[str, int | None], _Router] = {}
        self._latest_step = -1

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        loads = {(row["name"], row["cycle"]): best_known(row, "counts") for row in merged.table("experts")}
        loads = {key: counts for key, counts in loads.items() if counts and len(counts) > 1}
        if not loads or merged.step <= self._latest_step:
            return UNSEEN
        self._latest_step = merged.step
        if len(self._routers) > _MAX_ROUTERS:
            self._routers.clear()
        routers = {key: self._add(key, np.array(counts, float), merged.step) for key, counts in loads.items()}
        collapsed = {key: router for key, router in routers.items() if router.streak.length >= SUSTAINED}
        if not collapsed:
            return None
        (name, cycle), router = max(collapsed.items(), key=lambda it: (it[1].streak.length, it[1].starved))
        message = f"{router.starved} of the {len(router.counts)} experts of {name} get almost no tokens"
        message += "" if cycle is None else f" in cycle {cycle}"
        if others := len({other for other, _ in collapsed}) - 1:
            message += f", and {others} more router{'s have' if others > 1 else ' has'} collapsed"
        severity = critical_if(router.streak.length >= _CRITICAL)
        return Finding(severity, message, Culprit(name, phase="forward", cycle=cycle), router.streak.since)

    def _add(self, key: tuple[str, int | None], counts: Floats, step: int) -> _Router:
        router = self._routers.get(key)
        if router is None or len(router.counts) != len(counts):
            router = self._routers[key] = _Router(np.zeros(len(counts)), step)
        if not router.counts.any():
            router.first_step = step
        router.counts += counts
        if (fair := router.counts.mean()) >= _FAIR_TOKENS:
            router.starved = int((router.counts < _STARVED * fair).sum())
            router.streak.count(router.first_step, False, 2 * router.starved >= len(counts))
            router.counts[:] = 0
        return router
