"""The loss has risen well above its best, and stays there."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from statistics import median

from trainvitals_daemon.detectors.baseline import Baseline
from trainvitals_daemon.detectors.finding import EARLY_SIGNS, UNSEEN, Finding, Severity, Verdict, critical_if
from trainvitals_daemon.detectors.loss_level import LEVEL_STEPS, LossLevel
from trainvitals_daemon.detectors.readings import read
from trainvitals_daemon.detectors.track import SUSTAINED, Streak, state_of
from trainvitals_daemon.merge.step import MergedStep

# Noise is the median second difference, which a steady climb does not add to. Four are 6.6 deviations.
_TIMES_THE_NOISE = 4.0
_SHARE_OF_BEST = 0.5
_SHARE_OF_SIGNED_BEST = 2.0
# Adversarial and reinforcement losses wander, so a rise must dwarf those that the run came back from.
_TIMES_EARLIER_RISES = 3.0
# Ratios to the limit.
_ONSET = 0.25
_RECOVERED = 0.5
_CRITICAL = 2.0
# Longer than for a spike: a diverged run should not look resolved soon.
_NEW_NORMAL_STEPS = 1000

_OPENING_STEPS = 2 * LEVEL_STEPS
_IN_A_ROW = 5
_OPENING_ONSET = 1.5
_OPENING_RATIO = 2.0
# A blow-up can be too wild for the test against noise. Guessing among a million tokens costs 13.8.
_BLOWN_UP_RATIO = 10.0
_BLOWN_UP_LOSS = 15.0


@dataclass(slots=True)
class _Opening:
    """A run's first losses, judged on a log scale, where a blow-up is smooth and mere noise is not."""

    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def add(self, step: int, loss: float) -> tuple[float, int] | None:
        """The level that the loss has left and the step at which it did, if it has diverged."""
        self.steps.append(step)
        self.losses.append(loss)
        if min(self.losses) <= 0:
            return None
        for onset in range(1, len(self.losses) - _IN_A_ROW + 1):
            before = median(self.losses[:onset])
            if min(self.losses[onset:]) >= _OPENING_ONSET * before:
                return (before, self.steps[onset]) if self._is_clear(onset, before) else None
        return None

    def _is_clear(self, onset: int, before: float) -> bool:
        level = median(self.losses[-_IN_A_ROW:])
        if level >= max(_BLOWN_UP_RATIO * before, _BLOWN_UP_LOSS):
            return True
        logs = [math.log(loss) for loss in self.losses]
        noise = median(_bend(logs[end - 3 : end]) for end in range(3, len(logs) + 1))
        rise = math.log(level) - math.log(before)
        # An easy batch or two at the start look the same, but then the loss jumps once rather than climbs.
        is_doubtful = onset < SUSTAINED and self.losses[onset + 1] < _OPENING_ONSET * self.losses[onset]
        return rise >= max(math.log(_OPENING_RATIO), _TIMES_THE_NOISE * noise * (2 if is_doubtful else 1))


@dataclass(slots=True)
class _Episode:
    since: int
    # Fixed at the start, since a diverged loss is noisier and would soon excuse itself.
    limit: float
    severity: Severity
    # The rise when the loss was last seen to be getting worse, and the observations since.
    worst: float = 0.0
    steady_for: int = 0


@dataclass(slots=True)
class _Series:
    opening: _Opening = field(default_factory=_Opening)
    level: LossLevel = field(default_factory=LossLevel)
    bends: Baseline = field(default_factory=Baseline)
    streak: Streak = field(default_factory=Streak)
    best: float = math.inf
    # The highest rise since the level last fell back, and the highest that it fell back from by itself.
    peak: float = 0.0
    wander: float = 0.0
    # A loss that can be negative, as a policy's is, has no natural scale and need not fall.
    is_signed: bool = False
    episode: _Episode | None = None

    def add(self, step: int, loss: float) -> None:
        self.is_signed |= loss < 0 or (loss == 0 and self.level.start is None)
        self.level.add(loss)
        if self.episode:
            self.streak.count(step, False, False)
            self._follow(self.episode)
            return
        if len(self.level.losses) >= 3:
            self.bends.add(_bend(self.level.losses.recent[-3:]))
        self.episode = self._drift(step, loss)
        if len(self.opening.losses) < _OPENING_STEPS and (left := self.opening.add(step, loss)):
            before, since = left
            self.best = before
            self.episode = _Episode(since, (_OPENING_RATIO - 1) * before, "critical")

    def _drift(self, step: int, loss: float) -> _Episode | None:
        if self.level.start is None:
            self.streak.count(step, False, False)
            return None
        level = self.level.losses.median()
        self.best = min(self.best, level)
        rise = level - self.best
        floor = (_SHARE_OF_SIGNED_BEST if self.is_signed else _SHARE_OF_BEST) * self.level.scale(self.best)
        limit = max(floor, _TIMES_THE_NOISE * self.bends.median(), _TIMES_EARLIER_RISES * self.wander)
        streak, since = self.streak.count(step, False, loss - self.best > _ONSET * limit)
        if 0 < limit <= rise and streak >= LEVEL_STEPS:
            self.peak = 0.0
            return _Episode(since, limit, self._severity(limit))
        # An incident is not a habit, so a rise beyond the limit does not count as wandering.
        if rise < self.peak / 2:
            self.wander, self.peak = max(self.wander, self.peak if self.peak < limit else 0), 0.0
        self.peak = max(self.peak, rise)
        return None

    def _follow(self, episode: _Episode) -> None:
        episode.steady_for += 1
        rise = self.level.losses.median() - self.best
        if rise > episode.worst + _ONSET * episode.limit:
            episode.worst, episode.steady_for = rise, 0
        if episode.severity == "warning":
            episode.severity = self._severity(episode.limit)
        if median(self.level.losses.recent[-_IN_A_ROW:]) - self.best < _RECOVERED * episode.limit:
            self.episode = None

    def _severity(self, limit: float) -> Severity:
        return critical_if(not self.is_signed and self.level.losses.median() - self.best >= _CRITICAL * limit)


class Divergence:
    kind = "divergence"
    follows = ("nonfinite", "skipped_steps", "grad_spike", "loss_spike", *EARLY_SIGNS)

    def __init__(self) -> None:
        self._series: dict[Hashable, _Series] = {}

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        loss = read(merged).loss
        if loss is None:
            return UNSEEN
        series = state_of(self._series, loss.series, _Series)
        # One revised loss cannot change a verdict that rests on many.
        if not loss.usable or not series.streak.is_new(merged.step, is_revision):
            return None
        series.add(merged.step, loss.value)
        episode = series.episode
        if episode is None:
            return None
        if episode.steady_for >= _NEW_NORMAL_STEPS:
            del self._series[loss.series]
        message = f"loss has risen from {series.best:.4g} to {loss}"
        return Finding(episode.severity, message, since=episode.since)


def _bend(three: list[float]) -> float:
    return abs(three[0] - 2 * three[1] + three[2])
