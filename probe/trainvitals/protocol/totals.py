"""What adds up over a step: a rank does it over its calls, and the daemon over frames and ranks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trainvitals.protocol.frames import MAX_STEP, Logged, Phases

# The names that stand for one number, even if they are logged sample by sample.
_REDUCTIONS: dict[str, Callable[..., Any]] = {"loss": np.mean, "tokens": np.sum}


@np.errstate(all="ignore")
def add_logs(name: str, totals: Sequence[Any], calls: int) -> Logged:
    """Vectors of different lengths have no mean. Their total is empty, and so is any that it joins."""
    if reduction := _REDUCTIONS.get(name):
        totals = [reduction(it, dtype=float) if np.ndim(it) and len(it) else it for it in totals]
    shape, *others = set(map(np.shape, totals))
    return Logged([] if others else functools.reduce(np.add, totals, np.zeros(shape)).tolist(), calls)


def add_phases(laps: Sequence[Phases | None]) -> Phases | None:
    """None unless every lap was timed."""
    timed = [lap for lap in laps if lap]
    if not timed or len(timed) < len(laps):
        return None
    return Phases(*map(sum, zip(*timed, strict=True))) if timed[1:] else timed[0]


def add_fingerprints(batches: Sequence[int]) -> int | None:
    return sum(batches) % MAX_STEP if batches else None
