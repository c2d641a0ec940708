"""Steps have been much slower than usual for minutes."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from trainvitals_daemon.detectors.baseline import Baseline
from trainvitals_daemon.detectors.finding import UNSEEN, Finding, Verdict, critical_if
from trainvitals_daemon.detectors.track import Streak, Track, state_of
from trainvitals_daemon.merge.step import MergedStep

# Fast steps are sampled, so that a baseline spans minutes and not one lucky second.
_SAMPLE_SECONDS = 1.0
# A median of this many samples drops pauses for evaluation, checkpoints and compilation.
_SMOOTHING = 5
_BASELINE_SAMPLES = 20
_SLOWER = 1.5
_CRITICAL = 2.0
# Without a token count, a growing batch looks the same as a fault.
_CRITICAL_BY_TIME_ALONE = 4.0
_DEVIATIONS = 3
_IN_A_ROW = 20
_LASTING_SECONDS = 120.0
# A job without an accelerator shares its cores with whatever else runs.
_LASTING_SECONDS_ON_CPU = 900.0
_NEW_NORMAL_SAMPLES = 1800


@dataclass(slots=True)
class _Cost:
    """Seconds for a step, or for a token."""

    latest: Baseline = field(default_factory=lambda: Baseline(_SMOOTHING))
    track: Track = field(default_factory=lambda: Track(patience=_NEW_NORMAL_SAMPLES))

    def slowdown(self, step: int, cost: float) -> float:
        """1 unless the cost is abnormal."""
        self.latest.add(cost)
        baseline, limit, usual = self.track.baseline, math.inf, cost
        if len(baseline) >= _BASELINE_SAMPLES:
            usual = baseline.median()
            limit = usual * max(_SLOWER, baseline.spread() ** _DEVIATIONS)
        is_slow = self.latest.median() >= limit
        self.track.record(step, False, cost, limit if is_slow else None)
        return self.latest.median() / usual if is_slow else 1.0


class ThroughputDrop:
    kind = "throughput_drop"
    follows = ("straggler",)

    def __init__(self) -> None:
        self._costs: dict[Hashable, _Cost] = {}
        self._streak = Streak()
        self._sampled_steps: list[int] = []
        self._since = 0
        self._slow_seconds = 0.0

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        step, row = merged.step, merged.row
        seconds, rate = (_positive(row.get(column)) for column in ("step_seconds", "tokens_per_second"))
        steps = step - self._sampled_steps[-1] if self._sampled_steps else math.inf
        if not (seconds or rate) or steps <= 0 or (seconds and steps * seconds < _SAMPLE_SECONDS):
            return UNSEEN
        self._sampled_steps = [*self._sampled_steps[-(_SMOOTHING // 2) :], step]
        # Longer batches slow the steps and shorter ones the tokens. A fault slows both.
        regime = merged.regime()
        slowdown = min(
            state_of(self._costs, (unit, regime), _Cost).slowdown(step, cost)
            for unit, cost in (("step", seconds), ("token", rate and 1 / rate))
            if cost
        )
        streak, _ = self._streak.count(step, False, slowdown > 1)
        if streak <= 1:
            # The median turns some samples after the steps do.
            self._since, self._slow_seconds = self._sampled_steps[0], 0.0
            return None
        # Where a log has no times, the count alone decides.
        self._slow_seconds += steps * self._costs["step", regime].latest.median() if seconds else math.inf
        on_cpu = any(rank.place.device == "cpu" for rank in merged.ranks)
        if streak < _IN_A_ROW or self._slow_seconds < (
            _LASTING_SECONDS_ON_CPU if on_cpu else _LASTING_SECONDS
        ):
            return None
        message = f"throughput has been down since step {self._since}, to {1 / slowdown:.0%} of the usual"
        severity = critical_if(slowdown >= (_CRITICAL if rate else _CRITICAL_BY_TIME_ALONE))
        return Finding(severity, message, since=self._since)


def _positive(value: float | None) -> float | None:
    return value if value is not None and 0 < value < math.inf else None
