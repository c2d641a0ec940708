"""Which settings hold at a step, given the changes that the daemon has announced."""

from collections.abc import Iterable

import msgspec

from trainvitals.protocol.catalogue import SIGNALS
from trainvitals.protocol.frames import Change
from trainvitals.protocol.selection import LIVE_KEYS, Selection


class Schedule:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._pending: list[Change] = []
        self.heard = 0

    def hear(self, changes: Iterable[Change]) -> None:
        for change in changes:
            if change.serial > self.heard:
                self.heard = change.serial
                self._pending.append(change)

    def at(self, step: int) -> tuple[Selection, frozenset[str]]:
        """The settings, and any signals that are taken on this step besides. A late change holds from now."""
        due = [change for change in self._pending if change.first_step <= step]
        for change in sorted(due, key=lambda change: change.first_step):
            if settings := {key: change.settings[key] for key in LIVE_KEYS if key in change.settings}:
                self._selection = msgspec.convert(
                    msgspec.structs.asdict(self._selection) | settings, Selection
                )
        self._pending = [it for it in self._pending if step < it.first_step or step <= it.last_step]
        extra = (name for change in due if step <= change.last_step for name in change.extra_signals)
        return self._selection, frozenset(filter(SIGNALS.__contains__, extra))
