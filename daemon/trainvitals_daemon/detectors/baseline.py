"""What is usual for a positive quantity, robust to the very spikes that it is there to find."""

import bisect
import math
from collections import deque

_WINDOW = 128
# The distance between the quartiles of a normal distribution, in standard deviations.
_QUARTILES_APART = 1.349


class Baseline:
    """The median and spread of the logarithms of the latest values."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque()
        self._sorted: list[float] = []

    def __len__(self) -> int:
        return len(self._recent)

    def add(self, value: float) -> None:
        if not 0 < value < math.inf:
            return
        self._recent.append(math.log(value))
        bisect.insort(self._sorted, self._recent[-1])
        if len(self._recent) > _WINDOW:
            del self._sorted[bisect.bisect_left(self._sorted, self._recent.popleft())]

    def median(self) -> float:
        return math.exp(self._quantile(0.5))

    def spread(self) -> float:
        """One standard deviation, as a factor."""
        return math.exp(min((self._quantile(0.75) - self._quantile(0.25)) / _QUARTILES_APART, 10))

    def _quantile(self, share: float) -> float:
        return self._sorted[round(share * (len(self._sorted) - 1))]
