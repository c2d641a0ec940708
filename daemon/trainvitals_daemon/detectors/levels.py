"""Follows many quantities at once, each with its own baseline and streak."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from trainvitals.protocol.summary import Floats, Indices, Mask

_MEMORY = 32
_NEW_NORMAL = 200
_MAX_SLOTS = 1 << 20
_LEVEL, _LEARNED, _STREAK, _SINCE = range(4)


@dataclass
class Levels:
    """A baseline is a running mean of the logarithm, over about the last 32 normal observations."""

    table: Floats = field(default_factory=lambda: np.zeros((0, 4)))
    names: dict[Hashable, int] = field(default_factory=dict)
    latest_step: int = -1

    def slots(self, names: Iterable[Hashable]) -> Indices:
        """For quantities that have no numbers of their own."""
        if len(self.names) > _MAX_SLOTS:
            self.table, self.names = np.zeros((0, 4)), {}
        return np.array([self.names.setdefault(name, len(self.names)) for name in names], dtype=np.int64)

    def is_new(self, step: int) -> bool:
        """A step that is merged again must not count twice."""
        return step > self.latest_step

    def usual(self, slots: Indices, at_least: int) -> Floats:
        """NaN for a quantity with fewer observations."""
        rows = self._rows(slots)
        return np.where(rows[:, _LEARNED] >= at_least, np.exp(rows[:, _LEVEL]), np.nan)

    @np.errstate(all="ignore")
    def record(self, step: int, slots: Indices, values: Floats, abnormal: Mask) -> tuple[Indices, Indices]:
        """Returns each one's streak of abnormal observations, and its first step."""
        self.latest_step, rows, levels = step, self._rows(slots), np.log(np.abs(values))
        rows[:, _SINCE] = np.where(abnormal & (rows[:, _STREAK] > 0), rows[:, _SINCE], step)
        rows[:, _STREAK] = np.where(abnormal, rows[:, _STREAK] + 1, 0)
        rows[rows[:, _STREAK] == _NEW_NORMAL, _LEARNED] = 0
        learns = ~abnormal & np.isfinite(levels)
        rows[:, _LEARNED] += learns
        change = (levels - rows[:, _LEVEL]) / np.minimum(rows[:, _LEARNED], _MEMORY)
        rows[:, _LEVEL] += np.where(learns, change, 0)
        self.table[slots] = rows
        return rows[:, _STREAK].astype(np.int64), rows[:, _SINCE].astype(np.int64)

    def _rows(self, slots: Indices) -> Floats:
        if (missing := int(slots.max(initial=-1)) + 1 - len(self.table)) > 0:
            self.table = np.pad(self.table, ((0, missing), (0, 0)))
        return self.table[slots]


def worst(streaks: Indices, sizes: Floats, in_a_row: int) -> int | None:
    """Of those abnormal for long enough: the one that has been so longest, and then the largest."""
    if not (streaks >= in_a_row).any():
        return None
    return int(np.lexsort((-np.nan_to_num(sizes), -streaks))[0])
