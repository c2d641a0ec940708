"""The loss jumps far above its recent level."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from trainvitals_daemon.detectors.finding import EARLY_SIGNS, UNSEEN, Finding, Verdict, critical_if
from trainvitals_daemon.detectors.loss_level import LEVEL_STEPS, LossLevel
from trainvitals_daemon.detectors.readings import Batches, read
from trainvitals_daemon.detectors.track import SUSTAINED, Track, state_of
from trainvitals_daemon.merge.step import MergedStep

_SHARE_OF_LEVEL = 0.25
_DEVIATIONS = 8
_OVER_THE_TAIL = 3.0
# One hard batch stands far out of the noise, so a single step must stand further.
_ALONE = 3.0
# Until the noise is known, only a rise by this many times the largest loss so far counts.
_BEFORE_BASELINE = 50.0
_FEWEST_STEPS = 4
# A ratio to the limit. In a smooth run, the loss has then doubled.
_EXTREME = 4.0


@dataclass(slots=True)
class _Series:
    level: LossLevel = field(default_factory=LossLevel)
    # Of each loss over the level before it.
    rises: Track = field(default_factory=Track)
    batches: Batches = field(default_factory=Batches)

    def limit(self, usual: float, times_the_noise: float = 1.0) -> float:
        rises, losses = self.rises.baseline, self.level.losses
        if len(rises) >= LEVEL_STEPS:
            noise = max(_DEVIATIONS * rises.deviation(), _OVER_THE_TAIL * rises.tail())
            return max(_SHARE_OF_LEVEL * self.level.scale(usual), times_the_noise * noise) or math.inf
        if len(losses) >= _FEWEST_STEPS and losses.quantile(0) > 0:
            return _BEFORE_BASELINE * losses.quantile(1)
        return math.inf


class LossSpike:
    kind = "loss_spike"
    follows = ("nonfinite", "skipped_steps", "grad_spike", "divergence", *EARLY_SIGNS)

    def __init__(self) -> None:
        self._series: dict[Hashable, _Series] = {}

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        loss, _, batch = read(merged)
        if loss is None:
            return UNSEEN
        if not loss.usable:
            return None
        series = state_of(self._series, loss.series, _Series)
        usual = series.level.losses.median() if series.level.losses else loss.value
        is_new = series.rises.streak.is_new(merged.step, is_revision)
        rise, limit = (loss.value - usual) * series.batches.weight(batch, is_new), series.limit(usual)
        limit_alone = series.limit(usual, _ALONE) if rise >= limit else limit
        streak, since = series.rises.record(merged.step, is_revision, rise, limit if rise >= limit else None)
        if not streak:
            if is_new:
                series.level.add(loss.value)
            return None
        if not series.rises.baseline:
            series.level = LossLevel()
        if streak == 1:
            limit = limit_alone
        if rise < limit:
            return None
        severity = critical_if(rise >= _EXTREME * limit or streak >= SUSTAINED)
        return Finding(
            severity, f"loss {loss} is {loss.value - usual:.4g} above the usual {usual:.4g}", since=since
        )
