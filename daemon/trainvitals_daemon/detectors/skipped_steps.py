"""Loss scaling, or the script, keeps skipping steps, so nothing is being learned."""

from trainvitals_daemon.detectors.finding import Finding
from trainvitals_daemon.detectors.nonfinite import locate
from trainvitals_daemon.merge.step import MergedStep

_IN_A_ROW = 10
# A scale of 2**32 is halved about twenty times before the first step goes through.
_AT_THE_START = 32


class SkippedSteps:
    kind = "skipped_steps"

    def __init__(self) -> None:
        self._streak = 0
        self._limit = _AT_THE_START

    def judge(self, merged: MergedStep, is_revision: bool) -> Finding | None:
        if is_revision:
            return None
        if not merged.row.get("skipped"):
            self._streak, self._limit = 0, _IN_A_ROW
            return None
        self._streak += 1
        if self._streak < self._limit:
            return None
        return locate(merged, f"{self._streak} steps in a row were skipped")
