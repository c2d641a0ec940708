"""A job has resumed its weights, but not its optimizer's state."""

from dataclasses import dataclass

from trainvitals_daemon.detectors.finding import Culprit, Finding, Verdict, critical_if
from trainvitals_daemon.merge.step import MergedStep

# Scripts count from 0 or 1, and some take a step or two before that.
_RESUMED_FROM = 4
_LEARNED = 0.2


@dataclass
class OptimizerReset:
    # The loss with which the attempt before began and ended, if there was one.
    earlier_losses: tuple[float, float] | None = None
    kind = "optimizer_reset"
    follows = ()

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        starts = (item.frame.fresh_state_at for rank in merged.ranks for item in rank.items)
        first_step = next((step for step in starts if step is not None), None)
        if first_step is None:
            return None
        if first_step >= _RESUMED_FROM:
            message = f"the job begins at step {first_step} with an optimizer that has no state"
        elif self._continues(merged.row.get("loss")):
            message = "the loss goes on from where the last attempt ended, but the optimizer has no state"
        else:
            return None
        is_sure = first_step >= _RESUMED_FROM and self.earlier_losses is not None
        return Finding(critical_if(is_sure), message, Culprit(phase="optimizer"), first_step)

    def _continues(self, loss: float | None) -> bool:
        if loss is None or self.earlier_losses is None:
            return False
        first, last = self.earlier_losses
        return first - last > _LEARNED * abs(first) and abs(loss - last) < abs(loss - first) / 2
