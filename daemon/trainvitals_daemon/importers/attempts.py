"""Joins records into one set of values for each step, and tells restarts from repeated lines."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.importers.columns import column_of
from trainvitals_daemon.importers.file import LogFile
from trainvitals_daemon.importers.records import Record, Values

# Only these going back means a restart: validation may be written late, or be numbered by epoch.
_TRAINING = ("loss", "grad_norm", "lr")


@dataclass
class Attempt:
    number: int
    steps: dict[int, Values] = field(default_factory=dict)
    # The furthest step of each training value.
    reached: dict[str, int] = field(default_factory=dict)
    # Whether several ranks print each line.
    echoes: bool = False


class Attempts:
    def __init__(self, file: LogFile) -> None:
        self._file = file
        self._attempts = {1: Attempt(1)}
        self._current = self._attempts[1]
        # Every name met, in order.
        self.names: dict[str, None] = {}
        self._training: set[str] = set()
        self._rows = 0
        self._rank: float | None = None
        self._epoch = math.inf
        self._earlier_epochs = 0

    def read(self, records: Iterable[Record]) -> list[Attempt]:
        for step, values in records:
            if values and ("rank" not in values or self._is_first_rank(values.pop("rank"))):
                self._add(step, values)
        return self._unshuffled([attempt for _, attempt in sorted(self._attempts.items()) if attempt.steps])

    def _add(self, step: int, values: Values) -> None:
        stated = values.pop("attempt", math.nan)
        if not values.keys() <= self.names.keys():
            self.names |= dict.fromkeys(values)
            self._training.update(name for name in values if column_of(name) in _TRAINING)
        step += self._earlier_epochs
        training = self._training.intersection(values)
        reached = self._current.reached
        if stated.is_integer():
            self._switch_to(int(stated))
        elif any(step < reached.get(name, step) for name in training):
            if values.get("epoch", -math.inf) > self._epoch and self._starts_over(step):
                step = self._continue_in_next_epoch(step)
            elif self._is_echo(step, values, training):
                return
            else:
                self._switch_to(self._current.number + 1)
        if training:
            self._epoch = values.get("epoch", math.inf)
            self._current.reached.update(dict.fromkeys(training, step))
        known = self._current.steps.setdefault(step, values)
        if known is values:
            self._rows += 1
        else:
            self._join(known, values, training)
        self._file.check_size(self._rows, len(self.names) + len(TABLES["steps"]))

    def _switch_to(self, number: int) -> None:
        if number not in self._attempts:
            self._attempts[number] = Attempt(number)
        self._current = self._attempts[number]

    def _is_first_rank(self, rank: float) -> bool:
        if self._rank is None:
            self._rank = rank
        if rank != self._rank:
            self._file.note(f"several ranks wrote to it; only rank {self._rank:g} was read")
        return rank == self._rank

    def _starts_over(self, step: int) -> bool:
        return step - self._earlier_epochs <= next(iter(self._current.steps))

    def _continue_in_next_epoch(self, step: int) -> int:
        self._file.note("steps start again in each epoch, so they were numbered on from the epoch before")
        step -= self._earlier_epochs
        self._earlier_epochs = max(self._current.reached.values()) + (step == 0)
        return step + self._earlier_epochs

    def _is_echo(self, step: int, values: Values, training: set[str]) -> bool:
        """A restart can repeat values exactly too, but ranks that share a log do so from its first step."""
        attempt = self._current
        known = attempt.steps.get(step, {})
        if not all(name in known and _same(known[name], values[name]) for name in training):
            return False
        attempt.echoes = attempt.echoes or step == next(
            first for first, held in attempt.steps.items() if not training.isdisjoint(held)
        )
        return attempt.echoes

    def _join(self, known: Values, values: Values, training: set[str]) -> None:
        for name in training.intersection(known):
            if _same(known[name], values[name]):
                self._current.echoes = True
                continue
            self._file.note(f"some steps have several values of {name}; the last counts, unless one is NaN")
            if not math.isfinite(known[name]):
                del values[name]
        known |= values

    def _unshuffled(self, attempts: list[Attempt]) -> list[Attempt]:
        """A table that goes back all the time, yet never repeats a step, is only sorted some other way."""
        if len(attempts) <= max(2, self._rows // 4):
            return attempts
        steps = {step: values for attempt in attempts for step, values in attempt.steps.items()}
        return [Attempt(1, steps)] if len(steps) == self._rows else attempts


def _same(first: float, second: float) -> bool:
    return first == second or (math.isnan(first) and math.isnan(second))
