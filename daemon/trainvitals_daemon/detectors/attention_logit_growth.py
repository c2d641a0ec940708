"""Attention logits have become so large that each query sees one key, which comes before many divergences."""

import numpy as np

from trainvitals_daemon.detectors.finding import UNSEEN, Culprit, Finding, Verdict, critical_if
from trainvitals_daemon.detectors.levels import Levels, worst
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.signals.rows import best_known

# Healthy models reach the low hundreds. At the last, float32 resolves a logit only to 0.001.
_RAISED, _LARGE, _EXTREME = 100.0, 1000.0, 10_000.0
_SUDDEN = 10.0
_BASELINE_READINGS = 5


class AttentionLogitGrowth:
    kind = "attention_logit_growth"
    follows = ("nonfinite", "skipped_steps", "grad_spike", "loss_spike", "divergence", "activation_growth")

    def __init__(self) -> None:
        self._levels = Levels()

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        rows = [row for row in merged.table("attention") if row["cycle"] is None]
        if not rows or not self._levels.is_new(merged.step):
            return UNSEEN
        slots = self._levels.slots(row["name"] for row in rows)
        logits = np.array([best_known(row, "max_logit") for row in rows], dtype=float)
        is_sudden = logits >= np.maximum(_RAISED, _SUDDEN * self._levels.usual(slots, _BASELINE_READINGS))
        streaks, since = self._levels.record(merged.step, slots, logits, is_sudden | (logits >= _LARGE))
        if (at := worst(streaks, logits, 1)) is None:
            return None
        return Finding(
            critical_if(bool((logits >= _EXTREME).any())),
            f"the largest attention logit of {rows[at]['name']} has grown to {logits[at]:,.0f}",
            Culprit(rows[at]["name"], phase="forward"),
            int(since[at]),
        )
