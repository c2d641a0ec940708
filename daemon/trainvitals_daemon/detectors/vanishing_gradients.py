"""The gradient norm has fallen to almost nothing, and not because the loss has."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from trainvitals_daemon.detectors.baseline import Baseline
from trainvitals_daemon.detectors.finding import UNSEEN, Culprit, Finding, Verdict, critical_if
from trainvitals_daemon.detectors.readings import read
from trainvitals_daemon.detectors.track import Track, state_of
from trainvitals_daemon.merge.step import MergedStep

# Long, so that a slow decline does not take the baseline with it.
_WINDOW = 1024
_BASELINE_STEPS = 10
_SHARE_OF_MEDIAN = 0.01
# For a run that is very noisy, or that has spent most of its time in a spike.
_SHARE_OF_LOWER_QUARTILE = 0.1
_IN_A_ROW = 10
# Some trainers log a norm of 0 while their loss scale settles.
_AT_THE_START = 32
# Convergence comes down by degrees, so its last healthy norm is just over the limit.
_SUDDEN = 5.0


@dataclass(slots=True)
class _Series:
    norms: Track = field(default_factory=lambda: Track(Baseline(_WINDOW), patience=_WINDOW))
    losses: Baseline = field(default_factory=lambda: Baseline(_WINDOW))
    last_healthy_norm: float = 0.0

    def limit(self) -> float:
        norms = self.norms.baseline
        if len(norms) < _BASELINE_STEPS:
            return 0.0
        return min(_SHARE_OF_MEDIAN * norms.median(), _SHARE_OF_LOWER_QUARTILE * norms.quantile(0.25))

    def has_converged(self, loss: float) -> bool:
        return bool(self.losses) and loss <= self.losses.median() - abs(self.losses.median()) / 2


class VanishingGradients:
    kind = "vanishing_gradients"
    follows = ("nonfinite", "skipped_steps", "grad_spike", "loss_spike", "divergence")

    def __init__(self) -> None:
        self._series: dict[Hashable, _Series] = {}

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        loss, norms, _ = read(merged)
        if not norms:
            return UNSEEN
        norm = norms[0]
        if not norm.usable:
            return None
        series = state_of(self._series, norm.series, _Series)
        limit = series.limit()
        is_sudden = series.last_healthy_norm >= _SUDDEN * limit
        is_low = norm.value <= limit and (is_sudden or not (loss and series.has_converged(loss.value)))
        if not is_low and series.norms.streak.is_new(merged.step, is_revision):
            series.last_healthy_norm = norm.value
            if loss:
                series.losses.add(loss.value)
        streak, since = series.norms.record(merged.step, is_revision, norm.value, limit if is_low else None)
        if streak < (_IN_A_ROW if series.last_healthy_norm else _AT_THE_START):
            return None
        baseline = series.norms.baseline
        against = f", against the usual {baseline.median():.4g}" if limit and baseline else ""
        severity = critical_if(is_sudden or norm.value == 0)
        return Finding(severity, f"gradient norm stays at {norm}{against}", Culprit(phase="backward"), since)
