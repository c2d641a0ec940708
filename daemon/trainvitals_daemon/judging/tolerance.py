"""How far two figures may lie apart."""

from typing import Any, NamedTuple

import numpy as np

from trainvitals.protocol.summary import Floats

# A gradient below this share of the step's largest is truly 0, as for the bias of attention's keys.
ONLY_ROUNDING = 1e-6
_FEWEST_DECIMALS, _MOST_DECIMALS = 2, 8
_FEWEST_RATES, _FEWEST_DECIMALS_OF_A_RATE = 10, 6


class Tolerance(NamedTuple):
    rtol: float
    atol: float = 0

    @property
    def is_exact(self) -> bool:
        return not (self.rtol or self.atol)

    @np.errstate(all="ignore")
    def exceeded(self, a: Any, b: Any, size: Any = None, slack: Any = 0) -> Any:
        """`rtol` is of `size`, by default the larger magnitude. NaN agrees only with NaN."""
        size = np.maximum(np.abs(a), np.abs(b)) if size is None else size
        distance = np.abs(np.subtract(a, b))
        is_near = np.isfinite(distance) & (distance <= self.atol + self.rtol * size + slack)
        return ~(is_near | np.equal(a, b) | (np.isnan(a) & np.isnan(b)))


def rounding_of(printed: Floats, fewest_decimals: int = _FEWEST_DECIMALS) -> float:
    """Half a unit of the last decimal that a log prints."""
    finite = printed[np.isfinite(printed)]
    for decimals in range(fewest_decimals, _MOST_DECIMALS + 1):
        if np.allclose(finite, finite.round(decimals), rtol=1e-12, atol=0):
            return 0.5 * 10.0**-decimals
    return 0.0


def rounding_of_rates(printed: Floats) -> float:
    """A few round rates, such as 1e-6, were chosen so. Only a whole schedule shows that it was rounded."""
    return (
        rounding_of(printed, _FEWEST_DECIMALS_OF_A_RATE) if len(np.unique(printed)) >= _FEWEST_RATES else 0.0
    )
