"""The draft of the step now running, and when it is handed to the sender."""

import math
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from trainvitals.cycle.draft import Draft
from trainvitals.devices import Marker
from trainvitals.signals import micro_batches, timing
from trainvitals.signals.logbook import Logbook

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

_MAX_PENDING, _MAX_FORWARDS = 4096, 1 << 14
_LATE_LOG_SECONDS = 0.2
_MAX_LATE_POSTS = 16
_OF_A_BATCH = {"sample_ids", "tokens"}


class Journal:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._counter = session.counter
        self.draft = Draft()
        # From a training forward to the next optimizer step.
        self.running = False
        self.has_backward = False
        self._logbook = Logbook()
        # A script that names its samples before its first forward does so before each.
        self._logs_ahead: bool | None = None
        self._ahead = Draft()
        # Steps in which no gradients were cleared between backward calls, less those in which they were.
        self._plain_steps = 0
        self._last_marker: Marker | None = None
        self._ended_at, self._late_posts = math.inf, 0
        # The draft's lengths: at the latest optimizer step, at the latest backward's end, and at the end of
        # the latest backward whose gradients were then cleared.
        self._at_step = self._at_backward = self._at_cleared = self.draft.lengths()

    def open(self) -> None:
        """Training work is about to run, so the step before it has ended."""
        self.send()
        self.running = True
        if self._logs_ahead is None:
            self._logs_ahead = bool(self._ahead.sample_ids)
        if self._ahead.pending():
            self.draft.sample_ids += self._ahead.sample_ids
            self.draft.logged += self._ahead.logged
            self._ahead = Draft()

    def evaluates(self) -> None:
        """So the samples just named are not the next step's."""
        if self._ahead.pending():
            self._ahead = Draft()

    def start_clock(self) -> None:
        self._last_marker = Marker(self._session.registry.device)
        self._session.progress.timeline.restart(
            self._last_marker, timing.SIGNAL in self._session.panel.signals
        )

    def current(self) -> Draft:
        """Between steps, what is added belongs to the step just ended."""
        draft = self.draft
        if not self.running:
            draft.step = self._counter.latest
        if draft.pending() >= _MAX_PENDING:
            self._send_early(logs_only=False)
        return draft

    def log(self, values: Mapping[str, object]) -> None:
        is_ahead = not self.running and self._logs_ahead is not False and "sample_ids" in values
        draft = self.current()
        if self._ahead.pending() >= _MAX_PENDING:
            self.evaluates()
        for name, value in values.items():
            if value is not None:
                self._logbook.add(self._ahead if is_ahead and name in _OF_A_BATCH else draft, name, value)
        # Validation results must not wait for a next forward, which a checkpoint or a SIGTERM may hold off.
        is_late = not self.running and time.monotonic() - self._ended_at > _LATE_LOG_SECONDS
        if is_late and self._late_posts < _MAX_LATE_POSTS:
            self._late_posts += 1
            self.send()

    def after_backward(self) -> None:
        self._at_backward = self.draft.lengths()

    def gradients_cleared(self) -> None:
        self._at_cleared = self._at_backward

    def has_cleared(self) -> bool:
        return self._at_cleared is not self._at_step

    def settle_cleared(self, was_thrown_away: bool) -> None:
        """A script that clears on most steps, as for SAM or gradient surgery, has a use for every pass."""
        if was_thrown_away and self._plain_steps > 0:
            self.draft.forget(self._at_step, self._at_cleared)
        self._plain_steps -= 2
        self._count_from_here()

    def seal(self) -> None:
        """An optimizer has stepped, or the script has given the step up."""
        draft = self.draft
        marker = Marker(self._session.registry.device)
        draft.span = (draft.span[0] if draft.span else self._last_marker or marker, marker)
        self._time(marker)
        draft.ended_at, draft.lead, self._last_marker = time.time(), self._counter.lead, marker
        self._ended_at, self._late_posts = time.monotonic(), 0
        self.running = self.has_backward = False
        self._plain_steps += 1
        self._count_from_here()

    def send(self) -> None:
        if self.draft.step is not None:
            draft, self.draft = self.draft, Draft()
            self._count_from_here()
            self._post(draft)

    def close(self) -> None:
        if self.running:
            self._send_early(logs_only=True)
        else:
            self.send()

    def _count_from_here(self) -> None:
        self._at_step = self._at_backward = self._at_cleared = self.draft.lengths()

    def _time(self, marker: Marker) -> None:
        session = self._session
        if lap := session.progress.timeline.restart(marker, timing.SIGNAL in session.panel.signals):
            self.draft.laps.append(lap)
            if session.panel.periodic:
                self.draft.peak_memory = timing.peak_memory(session.registry.device)

    def _send_early(self, logs_only: bool) -> None:
        """The daemon adds a step's frames up, so a very long step need not pile up here."""
        draft = self.draft
        early = Draft(self._counter.candidates()[0] if draft.step is None else draft.step)
        early.forwards = dict.fromkeys(draft.forwards)
        # An optimizer may never step at all.
        if len(draft.forwards) > _MAX_FORWARDS:
            early.forwards, draft.forwards = draft.forwards, {}
        for name in ("logged", "sample_ids", *(() if logs_only else ("losses", "measurements", "batches"))):
            setattr(early, name, getattr(draft, name))
            setattr(draft, name, [])
        self._count_from_here()
        # Logging alone does not make a process a rank.
        if self._counter.latest is not None or self.has_backward:
            self._post(early)

    def _post(self, draft: Draft) -> None:
        if not draft.is_empty():
            session = self._session
            if session.panel.selection.micro_batches:
                micro_batches.add_rows(draft, session.meter.manifest)
            session.sender.post(draft, session.panel.standing(session.registry.place, self._counter.source))
