"""Where a loss stands. It may be negative or near zero, so rises are differences rather than ratios."""

from dataclasses import dataclass, field

from trainvitals_daemon.detectors.baseline import Baseline

# Short, so that the level keeps up with a falling loss.
LEVEL_STEPS = 16
# Near zero a loss multiplies easily, so a rise is also held against the way that it has come down.
_SHARE_OF_PROGRESS = 0.2


@dataclass(slots=True)
class LossLevel:
    losses: Baseline = field(default_factory=lambda: Baseline(LEVEL_STEPS))
    # The first full window's median.
    start: float | None = None

    def add(self, loss: float) -> None:
        self.losses.add(loss)
        if self.start is None and len(self.losses) == LEVEL_STEPS:
            self.start = self.losses.median()

    def scale(self, level: float) -> float:
        """What a rise from that level is a share of."""
        progress = 0.0 if self.start is None else self.start - level
        return max(abs(level), _SHARE_OF_PROGRESS * progress)
