"""The gradient norm jumps far above what has been usual."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from trainvitals_daemon.detectors.baseline import Baseline
from trainvitals_daemon.detectors.finding import EARLY_SIGNS, UNSEEN, Culprit, Finding, Verdict, critical_if
from trainvitals_daemon.detectors.readings import Batches, Reading, read
from trainvitals_daemon.detectors.track import SUSTAINED, Streak, Track, state_of
from trainvitals_daemon.merge.step import MergedStep

_BASELINE_STEPS = 10
# Ratios to the median. However wide a run's quartiles are, the second is a spike.
_BEFORE_BASELINE = 50.0
_WIDEST_LIMIT = 200.0
# A ratio to the limit.
_EXTREME = 2.5
# A bad batch fades from one step to the next; an instability grows by at least this factor.
_CLIMBING = 1.5


class _Bar(NamedTuple):
    """A norm must clear all three."""

    times_the_median: float
    deviations: int
    times_the_tail: float

    def over(self, baseline: Baseline) -> float:
        floor = self.times_the_median if len(baseline) >= _BASELINE_STEPS else _BEFORE_BASELINE
        ratio = min(max(floor, baseline.spread() ** self.deviations), _WIDEST_LIMIT)
        return max(ratio * baseline.median(), self.times_the_tail * baseline.tail())


_SPIKE = _Bar(4.0, 6, 3.0)
# An onset raises nothing. It dates the spike that it leads into, and a climb from it is critical sooner.
_ONSET = _Bar(2.5, 3, 1.5)
_INSTABILITY = _Bar(6.0, 4, 1.5)


@dataclass(slots=True)
class _Series:
    track: Track = field(default_factory=Track)
    onset: Streak = field(default_factory=Streak)
    previous: float = math.inf
    batches: Batches = field(default_factory=Batches)


class GradSpike:
    kind = "grad_spike"
    follows = ("nonfinite", "skipped_steps", "loss_spike", "divergence", *EARLY_SIGNS)

    def __init__(self) -> None:
        self._series: dict[Hashable, _Series] = {}

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        _, norms, batch = read(merged)
        if not norms:
            return UNSEEN
        if not all(norm.usable for norm in norms):
            return None
        # Every norm is followed, so that a lesser one has a baseline when a rank is late.
        verdicts = [self._compare(merged.step, is_revision, norm, batch) for norm in norms if norm.value > 0]
        return next((verdict for verdict in verdicts if verdict is not UNSEEN), None)

    def _compare(self, step: int, is_revision: bool, norm: Reading, batch: float | None) -> Verdict:
        series = state_of(self._series, norm.series, _Series)
        baseline = series.track.baseline
        usual = baseline.median()
        is_new = series.onset.is_new(step, is_revision)
        weight = series.batches.weight(batch, is_new)
        value = norm.value * weight
        is_climbing = value >= _CLIMBING * series.previous
        if is_new:
            series.previous = value
        raised_for, since = series.onset.count(step, is_revision, value >= _ONSET.over(baseline))
        is_instability = raised_for > 1 and is_climbing and value >= _INSTABILITY.over(baseline)
        limit = (_INSTABILITY if is_instability else _SPIKE).over(baseline) if raised_for else math.inf
        # A short batch says nothing of what is usual.
        streak, _ = series.track.record(
            step, is_revision, value if weight == 1 else usual, limit if value >= limit else None
        )
        if not streak:
            return UNSEEN if math.isnan(usual) else None
        ratio = norm.value / usual
        is_extreme = value >= _EXTREME * limit
        return Finding(
            critical_if(is_extreme or streak >= SUSTAINED or is_instability),
            f"gradient norm {norm} is {ratio:,.1f}x the usual {usual:.4g}",
            Culprit(phase="backward"),
            since=since,
        )
