"""The changes that an attempt's ranks are to make, at `trainvitals set`'s request or an incident's."""

import math
import time
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from trainvitals.protocol import settings
from trainvitals.protocol.frames import Change, Greeting, Request
from trainvitals.protocol.selection import LIVE_KEYS
from trainvitals_daemon.errors import UserError

# A rank hears only when a step ends, and the daemon answers within about this long.
_NOTICE_SECONDS = 0.5
_NOTICE_STEPS = 2
_MAX_CHANGES = 64


class Steering:
    def __init__(self) -> None:
        self._changes: deque[Change] = deque(maxlen=_MAX_CHANGES)
        self._has_news = False
        self._newest_step = 0
        self._step_seconds = math.inf

    def observe(self, step: int, seconds: float | None) -> None:
        self._newest_step = max(self._newest_step, step)
        if seconds is not None and seconds > 1e-6:
            self._step_seconds = seconds

    def take_news(self) -> bool:
        """Whether there has been a change since the last call."""
        had_news, self._has_news = self._has_news, False
        return had_news

    def unheard(self, greeting: Greeting | None) -> list[Change]:
        return [change for change in self._changes if greeting and change.serial > greeting.heard]

    def grant(self, request: Request, greetings: Collection[Greeting]) -> int:
        """Returns the first step of the change. Raises UserError."""
        values = live_settings(request.settings)
        asked = {*values, *values.get("signals", ())}
        for greeting in greetings:
            unchanged = {key for key in values if getattr(greeting.selection, key) == values[key]}
            if stuck := sorted(asked.intersection(greeting.fixed) - unchanged):
                raise UserError(
                    f"the job would have to recompile for {', '.join(stuck)}; give it at launch instead"
                )
        earliest = self._newest_step + _NOTICE_STEPS
        if request.first_step is not None and request.first_step < earliest:
            raise UserError(
                f"the run is past step {self._newest_step}, so name step {earliest} or a later one"
            )
        first_step = request.first_step or earliest + math.ceil(_NOTICE_SECONDS / self._step_seconds)
        self._announce(Change(0, first_step, values))
        return first_step

    def _announce(self, change: Change) -> None:
        # The time, so that a restarted daemon's numbers go on rising.
        serial = max(time.time_ns() // 1000, self._changes[-1].serial + 1 if self._changes else 0)
        self._changes.append(msgspec.structs.replace(change, serial=serial))
        self._has_news = True


def live_settings(given: Mapping[str, object]) -> dict[str, Any]:
    """Raises UserError."""
    try:
        values = settings.checked((settings.plain_key(key), value, key) for key, value in given.items())
    except settings.SettingsError as error:
        raise UserError(str(error)) from error
    if fixed := values.keys() - set(LIVE_KEYS):
        raise UserError(f"{', '.join(sorted(fixed))} cannot change in a live run; {', '.join(LIVE_KEYS)} can")
    return values
