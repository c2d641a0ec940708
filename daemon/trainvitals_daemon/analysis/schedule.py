"""The learning-rate schedule, as its values show it."""

import numpy as np
import polars as pl
from msgspec import Struct
from numpy.lib.stride_tricks import sliding_window_view

from trainvitals.protocol.summary import Floats, Indices
from trainvitals_daemon.analysis.series import series

# A jump changes the rate by this share, this many times faster than the steps around it do.
_JUMP_SHARE, _JUMP_SPEED, _AROUND = 0.1, 5, 4
# Less than this share of the peak may be a log's rounding, unless the decay takes only a few values.
_ROUNDING, _FEW_VALUES = 0.01, 12
# The error of a fit, as a share of the fall: small enough to look no further, and to be named at all.
_EXACT, _CLOSE = 0.001, 0.01
_FIT_POINTS, _FEWEST_POINTS = 256, 4


class Jump(Struct):
    step: int
    before: float
    after: float


class Schedule(Struct):
    peak: float
    last: float
    # The step on which the opening rise ends; 0 without one. Unknown while it lasts, or in a later stretch.
    warmup_steps: int | None
    # constant, rising, step, linear, cosine, inverse_sqrt, exponential or other.
    decay: str
    # The last step at the top, before a decay.
    decay_start: int | None
    jumps: list[Jump]


def schedule_of(table: pl.DataFrame) -> Schedule | None:
    steps, rates = series(table, "lr").finite()
    if not len(steps):
        return None
    changes = np.diff(rates)
    jumps = _jumps(steps, rates)
    top = _first([*np.flatnonzero(changes < 0), *jumps], len(changes))
    peak = int(rates[: top + 1].argmax())
    is_rising = peak == len(changes) > 0
    warmup = (
        int(steps[peak]) if peak and not is_rising else 0 if steps[0] <= 1 and top + len(changes) else None
    )
    smooth_end = _first(jumps[jumps >= top], len(changes))
    if is_rising:
        decay, warmup = "rising", None
    elif not np.delete(changes, jumps)[peak:].any():
        decay = "step" if len(jumps) else "constant"
    else:
        bottom = top + int(rates[top : smooth_end + 1].argmin())
        is_falling = not (changes[top:smooth_end] > 0).any()
        decay = (
            _shape(steps[top : bottom + 1], rates[top : bottom + 1], steps[peak]) if is_falling else "other"
        )
    return Schedule(
        peak=float(rates.max()),
        last=float(rates[-1]),
        warmup_steps=warmup,
        decay=decay,
        decay_start=int(steps[top]) if top < len(changes) and changes[top] < 0 else None,
        jumps=[Jump(int(steps[at + 1]), float(rates[at]), float(rates[at + 1])) for at in jumps],
    )


def _first(places: Indices | list[int], otherwise: int) -> int:
    return int(np.min(places, initial=otherwise))


def _jumps(steps: Indices, rates: Floats) -> Indices:
    """The places after which the rate jumps. The opening rise is no jump, however short."""
    changes = np.diff(rates)
    if not len(changes):
        return np.empty(0, np.int64)
    speeds = np.abs(changes) / np.maximum(np.diff(steps), 1)
    windows = sliding_window_view(np.pad(speeds, _AROUND, mode="reflect"), 2 * _AROUND + 1)
    least = _JUMP_SHARE * np.maximum(rates[1:], rates[:-1])
    if len(np.unique(rates[rates.argmax() :])) > _FEW_VALUES:
        least = np.maximum(least, _ROUNDING * rates.max())
    large = np.flatnonzero(np.abs(changes) > least)
    found = large[speeds[large] > _JUMP_SPEED * np.median(windows[large], axis=1)]
    return found[found >= _first(np.flatnonzero(changes <= 0), len(changes))]


@np.errstate(all="ignore")
def _shape(steps: Indices, rates: Floats, peak_step: int) -> str:
    if len(steps) < _FEWEST_POINTS or (np.diff(steps) <= 0).any():
        return "other"
    chosen = np.unique(np.linspace(0, len(steps) - 1, _FIT_POINTS).astype(int))
    times, rates = steps[chosen].astype(float), rates[chosen]

    def error(curve: Floats) -> float:
        """Of the best line through the rates against the curve."""
        misfit = np.sqrt(max(1 - np.corrcoef(curve, rates)[0, 1] ** 2, 0)) * rates.std() / np.ptp(rates)
        return float(misfit) if np.isfinite(misfit) else np.inf

    halving = np.log(rates[-1] / rates[0]) / np.ptp(times)
    errors = {
        "linear": error(times),
        "inverse_sqrt": error(times**-0.5),
        "exponential": error(np.exp(halving * (times - times[0]))),
    }
    if min(errors.values()) > _EXACT:
        # It may be unfinished, and may have been counted from the start of the run or of the decay.
        errors["cosine"] = min(
            error(np.cos(np.pi * (times - start) / ((times[-1] - start) * stretch)))
            for start in {0, peak_step, times[0]}
            for stretch in np.geomspace(1, 20, 120)
        )
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < _CLOSE else "other"
