"""The changes that an attempt's ranks are to make, at `trainvitals set`'s request or an incident's."""

import math
import time
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from trainvitals.protocol import settings
from trainvitals.protocol.frames import Change, Greeting
from trainvitals.protocol.selection import SETTABLE_KEYS
from trainvitals.protocol.spelling import plain_key
from trainvitals_daemon.errors import UserError

# A rank hears only when a step ends, and the daemon answers within about this long.
_NOTICE_SECONDS = 0.5
_NOTICE_STEPS = 2
_MAX_CHANGES = 64
_DEEPER_STEPS, _DEEPEN_EVERY_STEPS = 5, 100


class Steering:
    def __init__(self) -> None:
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

    def unheard(self, greeting: Greeting | None) -> list[Change]:
        return [change for change in self._changes if greeting and change.serial > greeting.heard]

    def grant(self, values: dict[str, Any], first_step: int | None, greetings: Collection[Greeting]) -> int:
        """Returns the first step of the change. Raises UserError."""
        asked = {*values, *values.get("signals", ())}
        for greeting in greetings:
            unchanged = {key for key in values if getattr(greeting.selection, key) == values[key]}
            if stuck := sorted(asked.intersection(greeting.fixed) - unchanged):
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
        # The time, so that a restarted daemon's numbers go on rising.
        serial = max(time.time_ns() // 1000, self._changes[-1].serial + 1 if self._changes else 0)
        self._changes.append(msgspec.structs.replace(change, serial=serial))
        self.has_news = True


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
