"""What an attempt's ranks are to hear: the changes that `set` or an incident asks for, and the incidents."""

import math
import time
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from trainvitals.protocol import settings
from trainvitals.protocol.frames import Change, Greeting, Request
from trainvitals.protocol.selection import SETTABLE_KEYS, Selection
from trainvitals.protocol.spelling import plain_key
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.text import printable

# A rank hears only when a step ends, and the daemon answers within about this long.
_NOTICE_SECONDS = 0.5
_NOTICE_STEPS = 2
_MAX_CHANGES, _MAX_LINES = 64, 8
_DEEPER_STEPS, _DEEPEN_EVERY_STEPS = 5, 100


class Steering:
    def __init__(self, echoes: bool) -> None:
        """With `echoes`, a rank on this node is to print each alert."""
        self._echoes = echoes
        self.incidents: list[dict[str, Any]] = []
        self._lines: deque[tuple[int, str]] = deque(maxlen=_MAX_LINES)
        self._printed = 0
        self._changes: deque[Change] = deque(maxlen=_MAX_CHANGES)
        self.has_news = False
        self.newest_step = 0
        self._step_seconds, self._deepened_at = math.inf, -math.inf

    def observe(self, step: int, seconds: float | None) -> None:
        self.newest_step = max(self.newest_step, step)
        if seconds is not None and seconds > 1e-6:
            self._step_seconds = seconds

    def take_news(self) -> bool:
        """Whether there has been anything to tell the ranks since the last call."""
        had_news, self.has_news = self.has_news, False
        return had_news

    def say(self, line: str) -> None:
        self._lines.append((_after(self._lines[-1][0] if self._lines else 0), line))

    def take_lines(self) -> list[str]:
        lines = [line for serial, line in self._lines if serial > self._printed and self._echoes]
        self._printed = self._lines[-1][0] if self._lines else 0
        return lines

    def news(self) -> tuple[list[Change], list[dict[str, Any]], list[tuple[int, str]]]:
        """For other nodes' daemons, which `follow` it."""
        changes = [it for it in self._changes if it.settings or it.last_step >= self.newest_step]
        return changes, self.incidents, list(self._lines)

    def follow(
        self, changes: list[Change], incidents: list[dict[str, Any]], lines: list[tuple[int, str]]
    ) -> None:
        if (changes, incidents, lines) != (list(self._changes), self.incidents, list(self._lines)):
            self._changes, self._lines = deque(changes, _MAX_CHANGES), deque(lines, _MAX_LINES)
            self.incidents, self.has_news = incidents, True

    def unheard(self, greeting: Greeting | None) -> list[Change]:
        return [change for change in self._changes if greeting and change.serial > greeting.heard]

    def grant(
        self, values: dict[str, Any], first_step: int | None, current: Selection, fixed: Collection[str]
    ) -> int:
        """Returns the first step of the change. Raises UserError."""
        changed = {key for key in values if getattr(current, key) != values[key]}
        if stuck := sorted({*changed, *values.get("signals", ())}.intersection(fixed)):
            raise UserError(
                f"the job would have to recompile for {', '.join(stuck)}; give it at launch instead"
            )
        earliest = self.newest_step + _NOTICE_STEPS
        if first_step is not None and first_step < earliest:
            raise UserError(
                f"the run is past step {self.newest_step}, so name step {earliest} or a later one"
            )
        first_step = first_step or earliest + math.ceil(_NOTICE_SECONDS / self._step_seconds)
        self._announce(Change(0, first_step, values))
        return first_step

    def deepen(self, signals: tuple[str, ...]) -> range:
        """Has the ranks take more for a few steps, and returns those. A quick repeat does nothing."""
        first = self.newest_step + _NOTICE_STEPS
        if not signals or first < self._deepened_at + _DEEPEN_EVERY_STEPS:
            return range(0)
        self._deepened_at = first
        self._announce(Change(0, first, {}, signals, first + _DEEPER_STEPS - 1))
        return range(first, first + _DEEPER_STEPS)

    def _announce(self, change: Change) -> None:
        serial = _after(self._changes[-1].serial if self._changes else 0)
        self._changes.append(msgspec.structs.replace(change, serial=serial))
        self.has_news = True


def _after(serial: int) -> int:
    """The time, so that a restarted daemon's numbers go on rising."""
    return max(time.time_ns() // 1000, serial + 1)


def granted(request: Request, first_step: int | None) -> str:
    assignments = " ".join(map("=".join, request.settings.items()))
    return f"{request.run}: {printable(assignments)} from step {first_step}"


def live_settings(given: Mapping[str, object]) -> dict[str, Any]:
    """Raises UserError."""
    try:
        values = settings.checked((plain_key(key), value, key) for key, value in given.items())
    except settings.SettingsError as error:
        raise UserError(str(error)) from error
    if fixed := values.keys() - set(SETTABLE_KEYS):
        raise UserError(
            f"{', '.join(sorted(fixed))} cannot change in a live run; {', '.join(SETTABLE_KEYS)} can"
        )
    return values
