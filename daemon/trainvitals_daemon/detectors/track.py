"""Follows one quantity: its streak of abnormal observations, its baseline, and its new normal."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

from trainvitals_daemon.detectors.baseline import Baseline

# Abnormal observations in a row that are no longer a blip.
SUSTAINED = 3
_MAX_SERIES = 256

_State = TypeVar("_State")


@dataclass(slots=True)
class Streak:
    """Counts observations rather than steps, since logs are often sparse."""

    length: int = 0
    since: int = 0
    latest_step: int = -1

    def is_new(self, step: int, is_revision: bool) -> bool:
        """A revision is new to a quantity that the step's earlier versions lacked."""
        return not is_revision or step > self.latest_step

    def count(self, step: int, is_revision: bool, abnormal: bool) -> tuple[int, int]:
        """The length of the streak that this step is part of, and its first step."""
        if not self.is_new(step, is_revision):
            is_latest = abnormal and self.length and step == self.latest_step
            return (self.length, self.since) if is_latest else (int(abnormal), step)
        self.latest_step = step
        if not (abnormal and self.length):
            self.since = step
        self.length = self.length + 1 if abnormal else 0
        return self.length, self.since


@dataclass(slots=True)
class Track:
    baseline: Baseline = field(default_factory=Baseline)
    # A level that lasts for more observations than this is the new normal.
    patience: int = 200
    streak: Streak = field(default_factory=Streak)

    def record(self, step: int, is_revision: bool, value: float, limit: float | None) -> tuple[int, int]:
        """`limit` is the one that the value broke, if any. Returns what `Streak.count` does."""
        is_new = self.streak.is_new(step, is_revision)
        length, since = self.streak.count(step, is_revision, limit is not None)
        if is_new and length <= 1:
            # A streak leaves one value, cut to the limit: frequent blips widen the tail, and no
            # incident moves the median.
            self.baseline.add(value if limit is None else limit)
        elif is_new and length > self.patience:
            self.baseline.clear()
            self.streak.length = 0
        return length, since


def state_of(states: dict[Hashable, _State], series: Hashable, fresh: Callable[[], _State]) -> _State:
    """Keeps a state for each series of comparable values, and forgets the oldest of too many."""
    if series not in states:
        if len(states) >= _MAX_SERIES:
            del states[next(iter(states))]
        states[series] = fresh()
    return states[series]
