"""Step numbers. A step is one iteration of the first optimizer to step; the others join it."""

from collections import Counter
from collections.abc import Iterable

from trainvitals import notices
from trainvitals.protocol.frames import StepSource

_PRECEDENCE: tuple[StepSource, ...] = ("guess", "optimizer", "framework", "set_step")
# An optimizer that has been idle for this many steps is no longer waited for, nor followed.
_PATIENCE = 16


class StepCounter:
    """Optimizers are known by serial number."""

    def __init__(self) -> None:
        self.source: StepSource = "guess"
        # The step that the latest optimizer step belonged to.
        self.latest: int | None = None
        self.lead: int | None = None
        self._announced: int | None = 1
        self._last_given: int | None = None
        self._turns: Counter[int] = Counter()
        self._idle: dict[int, int] = {}
        # Those that joined the latest step without having taken part in a recent one.
        self._newcomers: set[int] = set()

    @property
    def upcoming(self) -> int:
        """The number of the next step to begin."""
        return self._announced if self._announced is not None else (self.latest or 0) + 1

    @property
    def expected(self) -> list[int]:
        return [serial for serial, idle in self._idle.copy().items() if idle < _PATIENCE]

    @property
    def complete(self) -> bool:
        """Whether every optimizer that is expected in the latest step has stepped."""
        return all(serial in self._turns for serial in self.expected)

    def candidates(self) -> tuple[int, ...]:
        """The steps that the work now running may turn out to belong to."""
        if self.latest is None or self.complete or self._announced is not None:
            return (self.upcoming,)
        return (self.latest, self.upcoming)

    def announce(self, number: int, source: StepSource) -> bool:
        """Numbers the step now running. False if that changes nothing, or a better source has spoken."""
        if _PRECEDENCE.index(source) < _PRECEDENCE.index(self.source):
            return False
        is_successor = source == self.source == "set_step" and self._last_given in (number - 1, number)
        self.source, self._last_given = source, number
        if is_successor and self.latest is not None and number < self.latest:
            # Not a rollback: the script numbers an outer loop that holds several optimizer steps.
            notices.note(
                "set_step falls behind the optimizer's steps, so steps go on being counted by those."
            )
            return False
        self._announced = None if number == self.latest else number
        return self._announced is not None

    def expect(self, serials: Iterable[int]) -> None:
        """Gives optimizers that have never stepped one step in which to do so."""
        for serial in serials:
            self._idle.setdefault(serial, _PATIENCE - 2)

    def retire(self, serial: int) -> None:
        """The garbage collector calls this at any moment, which is why `_idle` is walked as a copy."""
        self._idle.pop(serial, None)
        if serial == self.lead:
            self.lead = None

    def advance(self, serial: int) -> bool:
        """Records an optimizer's step in `latest`. True if that began a new step."""
        # A newcomer that steps twice running has replaced the lead. A critic has always stepped beside it.
        if self.lead is not None and (serial in self._newcomers or self._turns[serial] >= _PATIENCE):
            self.retire(self.lead)
        takes_over = self.lead is None
        if takes_over:
            self.lead = serial
        begins = takes_over or self._announced is not None or (serial == self.lead and serial in self._turns)
        if begins:
            self.latest, self._announced = self.upcoming, None
            self._turns.clear()
            self._newcomers.clear()
            self._idle = {other: idle + 1 for other, idle in self._idle.copy().items()}
        elif serial not in self.expected:
            self._newcomers.add(serial)
        self._turns[serial] += 1
        self._idle[serial] = 0
        return begins

    def skip(self, number: int) -> None:
        """Counts an iteration that the script gave up, although it may have announced the next since."""
        self._announced = None if self.upcoming == number else self._announced
        self.latest = number
        self._turns = Counter(self.expected)

    def turns(self, serial: int) -> int:
        """How often an optimizer has stepped in the latest step."""
        return self._turns[serial]
