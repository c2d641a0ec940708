"""What is usual for a quantity, robust to the very spikes that it is there to find."""

import bisect
import math
from dataclasses import dataclass, field

# The distance between the quartiles of a normal distribution, in standard deviations.
_QUARTILES_APART = 1.349


@dataclass(slots=True)
class Baseline:
    """Quantiles of the latest finite values. NaN while there are none, which breaks no limit."""

    window: int = 128
    recent: list[float] = field(default_factory=list)
    ordered: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.recent)

    def add(self, value: float) -> None:
        if not math.isfinite(value):
            return
        self.recent.append(value)
        bisect.insort(self.ordered, value)
        if len(self.recent) > self.window:
            del self.ordered[bisect.bisect_left(self.ordered, self.recent.pop(0))]

    def clear(self) -> None:
        self.recent, self.ordered = [], []

    def quantile(self, share: float) -> float:
        return self.ordered[round(share * (len(self.ordered) - 1))] if self.ordered else math.nan

    def median(self) -> float:
        return self.quantile(0.5)

    def tail(self) -> float:
        """What the run reaches by habit: the third largest of 128 values, the largest of a few."""
        return self.quantile(0.985)

    def deviation(self) -> float:
        """One standard deviation."""
        return (self.quantile(0.75) - self.quantile(0.25)) / _QUARTILES_APART

    def spread(self) -> float:
        """One standard deviation on a log scale, as a factor. For positive values."""
        return math.pow(min(self.quantile(0.75) / self.quantile(0.25), 1e6), 1 / _QUARTILES_APART)
