"""The tokens of a transformer's residual stream have all become one direction."""

import numpy as np

from trainvitals_daemon.detectors.finding import UNSEEN, Culprit, Finding, Verdict, critical_if
from trainvitals_daemon.detectors.levels import Levels
from trainvitals_daemon.detectors.track import SUSTAINED
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.signals.rows import best_known

# Healthy late layers reach a mean cosine of 0.9. A rank near 1 may also be one token with a massive
# activation, which the cosines tell apart: the others still point every way.
_ALIKE = 0.999
_ONE_DIRECTION = 1.1
_MIN_ROWS = 16
_CRITICAL = 10


class RepresentationCollapse:
    kind = "representation_collapse"
    follows = ("nonfinite", "divergence", "loss_spike", "grad_spike", "activation_growth")

    def __init__(self) -> None:
        self._levels = Levels()

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        rows = [
            row for row in merged.table("collapse") if row["part"] and best_known(row, "rows") >= _MIN_ROWS
        ]
        # A stack without attention may well have inputs of one dimension.
        attending = {row["stack"] for row in rows if row["part"] == "attn"}
        rows = [row for row in rows if row["stack"] in attending]
        if not rows or not self._levels.is_new(merged.step):
            return UNSEEN
        cosines, ranks = (
            np.array([best_known(row, it) for row in rows], float) for it in ("mean_cosine", "effective_rank")
        )
        slots = self._levels.slots((row["name"], row["cycle"]) for row in rows)
        streaks, since = self._levels.record(
            merged.step, slots, ranks, (cosines >= _ALIKE) | (ranks <= _ONE_DIRECTION)
        )
        if streaks.max() < SUSTAINED:
            return None
        # Rows are in the order computed, and every later layer inherits it.
        at = int(streaks.argmax())
        name, cycle = rows[at]["name"], rows[at]["cycle"]
        figures = f"a mean cosine of {cosines[at]:.4f} and an effective rank of {ranks[at]:.1f}"
        return Finding(
            critical_if(bool(streaks[at] >= _CRITICAL)),
            f"the tokens after {name}{'' if cycle is None else f' in cycle {cycle}'} have {figures}",
            Culprit(name, phase="forward", cycle=cycle),
            int(since[at]),
        )
