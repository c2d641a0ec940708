"""The gradient norm jumps far above what has been usual."""

import math
from collections.abc import Hashable

import numpy as np

from trainvitals.protocol import summary
from trainvitals_daemon.detectors.baseline import Baseline
from trainvitals_daemon.detectors.finding import Finding
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.merge.tensors import Tensors

# Ratios to the median.
_ABNORMAL = 4.0
_EXTREME = 10.0
_BEFORE_BASELINE = 50.0
# However noisy a run is, this much is a spike.
_ALWAYS_ABNORMAL = 200.0
_DEVIATIONS = 6
_BASELINE_STEPS = 10
_SUSTAINED_STEPS = 3
# A level that lasts this long is the new normal.
_NEW_NORMAL_STEPS = 200
_LABELS = {
    "merged": "",
    "reported": ", as the job's clipper reported it",
    "partial": " (partial: this node's ranks only)",
}
_MAX_BASELINES = 256
_Kind = tuple[str, Hashable, int]


class GradSpike:
    kind = "grad_spike"

    def __init__(self) -> None:
        self._baselines: dict[_Kind, Baseline] = {}
        self._streak = 0
        # By tensor: a running mean of its squared norm.
        self._usual = np.empty(0)

    def judge(self, merged: MergedStep, is_revision: bool) -> Finding | None:
        # A norm is comparable only with one over the same optimizers and, if partial, as many ranks.
        regime = merged.regime()
        norms = {
            (source, regime, source == "partial" and len(merged.ranks)): norm
            for source, norm in merged.norms().items()
        }
        if merged.row.get("skipped") or not all(map(math.isfinite, norms.values())):
            return None
        finding = self._compare(merged, norms, streak=self._streak + (not is_revision))
        if not is_revision:
            self._streak = self._streak + 1 if finding else 0
            if self._streak > _NEW_NORMAL_STEPS or len(self._baselines) > _MAX_BASELINES:
                self._baselines.clear()
            if finding is None:
                self._learn(merged, norms)
        return finding

    def _compare(self, merged: MergedStep, norms: dict[_Kind, float], streak: int) -> Finding | None:
        key = next((key for key in norms if self._baselines.get(key)), None)
        if key is None:
            return None
        baseline, norm = self._baselines[key], norms[key]
        ratio = norm / baseline.median()
        floor = _ABNORMAL if len(baseline) >= _BASELINE_STEPS else _BEFORE_BASELINE
        if ratio < min(max(floor, baseline.spread() ** _DEVIATIONS), _ALWAYS_ABNORMAL):
            return None
        message = (
            f"gradient norm {norm:.4g}{_LABELS[key[0]]} is {ratio:,.1f}x the usual {baseline.median():.4g}"
        )
        name, where = self._blame(merged.tensors.of_signal("grad")) if merged.tensors else (None, "")
        critical = ratio >= _EXTREME or streak >= _SUSTAINED_STEPS
        return Finding("critical" if critical else "warning", message + where, name, phase="backward")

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

    def _learn(self, merged: MergedStep, norms: dict[_Kind, float]) -> None:
        for key, norm in norms.items():
            self._baselines.setdefault(key, Baseline()).add(norm)
        if merged.tensors:
            gradients = merged.tensors.of_signal("grad")
            squares = self._squares(gradients)
            usual = self._usual[gradients.ids]
            self._usual[gradients.ids] = np.where(usual > 0, 0.9 * usual + 0.1 * squares, squares)

    def _squares(self, gradients: Tensors) -> summary.Floats:
        if len(self._usual) < len(gradients.index.keys):
            self._usual = np.pad(self._usual, (0, len(gradients.index.keys) - len(self._usual)))
        squares = summary.sum_of_squares(gradients.records)
        return np.where(np.isfinite(squares), squares, 0)
