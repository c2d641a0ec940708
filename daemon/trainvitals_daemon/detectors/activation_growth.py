"""A block's output has grown far faster than training makes it grow."""

import numpy as np

from trainvitals.protocol import summary
from trainvitals_daemon.detectors.finding import UNSEEN, Culprit, Finding, Verdict, critical_if
from trainvitals_daemon.detectors.levels import Levels
from trainvitals_daemon.detectors.track import SUSTAINED
from trainvitals_daemon.merge.step import MergedStep

# A healthy residual stream can grow tenfold in its first steps, but not again within some dozens.
_BASELINE_STEPS = 32
_GROWN, _EXTREME = 10.0, 100.0


class ActivationGrowth:
    kind = "activation_growth"
    follows = (
        "nonfinite",
        "skipped_steps",
        "grad_spike",
        "loss_spike",
        "divergence",
        "attention_logit_growth",
    )

    def __init__(self) -> None:
        self._levels = Levels()

    @np.errstate(all="ignore")
    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        if merged.tensors is None or not self._levels.is_new(merged.step):
            return UNSEEN
        tensors, index = merged.tensors, merged.tensors.index
        rows = np.flatnonzero(index.is_block_output[tensors.ids])
        if not len(rows):
            return UNSEEN
        ids, records = tensors.ids[rows], tensors.records[rows]
        sizes = summary.rms(records)
        slots = self._levels.slots(map(index.name, ids.tolist()))
        usual = self._levels.usual(slots, _BASELINE_STEPS)
        ratios = sizes / usual
        streaks, since = self._levels.record(merged.step, slots, sizes, ratios >= _GROWN)
        grown = np.flatnonzero((streaks >= SUSTAINED) | (ratios >= _EXTREME))
        if not len(grown):
            return None
        # Tensors are numbered as first computed, and what grows in one block shows in all the later ones.
        at, name = grown[0], index.name(ids[grown[0]])
        return Finding(
            critical_if(bool((ratios[grown] >= _EXTREME).any() and streaks.max() >= SUSTAINED)),
            f"the output of {name} has a root mean square of {sizes[at]:.4g}, {ratios[at]:,.0f}x the usual",
            Culprit(name, phase="forward"),
            int(since[grown].min()),
        )
