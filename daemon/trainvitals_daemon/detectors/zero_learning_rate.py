"""Steps go on with a learning rate of 0 in every parameter group."""

from trainvitals_daemon.detectors.finding import UNSEEN, Culprit, Finding, Verdict
from trainvitals_daemon.detectors.track import Streak
from trainvitals_daemon.merge.step import MergedStep

_IN_A_ROW = 5
# A schedule has decayed, rather than been cut off, if its last rate was at most this share of its peak.
_DECAYED = 0.25
_IN_A_ROW_AFTER_DECAY = 10
# A log that rounds the rate shows 0 for the last 2% or so of a cosine schedule.
_SHARE_OF_RUN_AFTER_DECAY = 0.05


class ZeroLearningRate:
    kind = "zero_learning_rate"
    follows = ("nonfinite",)

    def __init__(self) -> None:
        self._streak = Streak()
        self._peak = self._last_rate = 0.0

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        row = merged.row
        # A warm-up waits at 0 while loss scaling skips steps.
        if row.get("lr") is None or row.get("skipped"):
            return UNSEEN
        rate = row["lr"] or max((row[name] or 0 for name in row if name.startswith("lr/")), default=0)
        if rate > 0 and self._streak.is_new(merged.step, is_revision):
            self._peak, self._last_rate = max(self._peak, rate), rate
        streak, since = self._streak.count(merged.step, is_revision, rate == 0)
        if streak < _IN_A_ROW:
            return None
        if not 0 < self._last_rate <= _DECAYED * self._peak:
            message = f"the learning rate has been 0 since step {since}"
        elif streak >= _IN_A_ROW_AFTER_DECAY and merged.step - since >= _SHARE_OF_RUN_AFTER_DECAY * since:
            message = f"the learning rate decayed to 0 at step {since}, and the job goes on"
        else:
            return None
        return Finding("critical", message, Culprit(phase="optimizer"), since)
