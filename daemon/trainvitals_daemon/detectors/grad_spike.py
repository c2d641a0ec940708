"""The gradient norm jumps far above what has been usual."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trainvitals.protocol import summary
from trainvitals_daemon.detectors.baseline import Baseline
from trainvitals_daemon.detectors.finding import UNSEEN, Finding, Verdict, critical_if
from trainvitals_daemon.detectors.readings import Reading, read
from trainvitals_daemon.detectors.track import SUSTAINED, Streak, Track, state_of
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.merge.tensors import Tensors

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


class GradSpike:
    kind = "grad_spike"
    follows = ("nonfinite", "skipped_steps", "loss_spike", "divergence")

    def __init__(self) -> None:
        self._series: dict[Hashable, _Series] = {}
        # By tensor: a running mean of its squared norm.
        self._usual = np.empty(0)

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        norms = read(merged).norms
        if not norms:
            return UNSEEN
        if not all(norm.usable for norm in norms):
            return None
        # Every norm is followed, so that a lesser one has a baseline when a rank is late.
        verdicts = [self._compare(merged.step, is_revision, norm) for norm in norms if norm.value > 0]
        finding = next((verdict for verdict in verdicts if verdict is not UNSEEN), None)
        if merged.tensors is None or (finding is None and is_revision):
            return finding
        gradients = merged.tensors.of_signal("grad")
        if finding is None:
            self._learn(gradients)
            return None
        name, where = self._blame(gradients)
        return finding._replace(message=finding.message + where, name=name)

    def _compare(self, step: int, is_revision: bool, norm: Reading) -> Verdict:
        series = state_of(self._series, norm.series, _Series)
        baseline = series.track.baseline
        usual = baseline.median()
        is_climbing = norm.value >= _CLIMBING * series.previous
        if series.onset.is_new(step, is_revision):
            series.previous = norm.value
        raised_for, since = series.onset.count(step, is_revision, norm.value >= _ONSET.over(baseline))
        is_instability = raised_for > 1 and is_climbing and norm.value >= _INSTABILITY.over(baseline)
        limit = (_INSTABILITY if is_instability else _SPIKE).over(baseline) if raised_for else math.inf
        streak, _ = series.track.record(step, is_revision, norm.value, limit if norm.value >= limit else None)
        if not streak:
            return UNSEEN if math.isnan(usual) else None
        ratio = norm.value / usual
        is_extreme = norm.value >= _EXTREME * limit
        return Finding(
            critical_if(is_extreme or streak >= SUSTAINED or is_instability),
            f"gradient norm {norm} is {ratio:,.1f}x the usual {usual:.4g}",
            phase="backward",
            since=since,
        )

    def _blame(self, gradients: Tensors) -> tuple[str | None, str]:
        """The layer with most of the rise in squared norm, or its one tensor that has over half."""
        index = gradients.index
        rise = np.maximum(self._squares(gradients) - self._usual[gradients.ids], 0)
        if not 0 < rise.sum() < math.inf:
            return None, ""
        shares = rise / rise.sum()
        layers = index.layer_of[gradients.ids]
        layer_shares = np.bincount(layers, shares)
        layer = int(layer_shares.argmax())
        top = int((shares * (layers == layer)).argmax())
        layer_name, tensor_name = index.shown(*index.layers[layer]), index.name(gradients.ids[top])
        where = f"; {layer_name} has {layer_shares[layer]:.0%} of the rise, led by {tensor_name}"
        return tensor_name if shares[top] > 0.5 else layer_name, where

    def _learn(self, gradients: Tensors) -> None:
        squares = self._squares(gradients)
        usual = self._usual[gradients.ids]
        self._usual[gradients.ids] = np.where(usual > 0, 0.9 * usual + 0.1 * squares, squares)

    def _squares(self, gradients: Tensors) -> summary.Floats:
        if len(self._usual) < len(gradients.index.keys):
            self._usual = np.pad(self._usual, (0, len(gradients.index.keys) - len(self._usual)))
        squares = summary.sum_of_squares(gradients.records)
        return np.where(np.isfinite(squares), squares, 0)
