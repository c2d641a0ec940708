"""A step that was applied had a loss or a gradient that is NaN or infinite."""

from trainvitals_daemon.detectors.finding import UNSEEN, Finding, Verdict
from trainvitals_daemon.detectors.readings import read
from trainvitals_daemon.detectors.track import SUSTAINED, Streak
from trainvitals_daemon.merge.step import MergedStep


class Nonfinite:
    kind = "nonfinite"
    follows = ()

    def __init__(self) -> None:
        self._streak = Streak()

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        loss, norms, _ = read(merged)
        if loss is None and not norms:
            return UNSEEN
        # Loss scaling overflows now and then by design. A masked -inf in an activation alone is no fault.
        skipped = merged.row.get("skipped")
        streak, _ = self._streak.count(merged.step, is_revision, not skipped and merged.is_nonfinite())
        if not streak:
            return None
        # Many logs show such an overflow without saying that the step was skipped.
        if skipped is None and not merged.ranks and loss and loss.usable and streak < SUSTAINED:
            return Finding(
                "warning", "the gradient norm is not finite; loss scaling may have skipped the step"
            )
        return Finding("critical", "loss or gradient is not finite")
