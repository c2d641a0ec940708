"""Loss scaling, or the script, keeps skipping steps, so nothing is being learned."""

from trainvitals_daemon.detectors.finding import UNSEEN, Finding, Verdict
from trainvitals_daemon.detectors.track import Streak
from trainvitals_daemon.merge.step import MergedStep

_IN_A_ROW = 10
# A scale of 2**32 is halved about twenty times before the first step goes through.
_AT_THE_START = 32


class SkippedSteps:
    kind = "skipped_steps"
    follows = ("nonfinite", "divergence", "activation_growth", "attention_logit_growth")

    def __init__(self) -> None:
        self._streak = Streak()
        self._limit = _AT_THE_START

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        skipped = merged.row.get("skipped")
        if skipped is None:
            return UNSEEN
        if not skipped:
            self._limit = _IN_A_ROW
        streak, since = self._streak.count(merged.step, is_revision, skipped)
        if streak < self._limit:
            return None
        return Finding("critical", f"{streak} steps in a row were skipped", since=since)
