"""Holds finished drafts until their numbers have left the device, then sends them in order."""

import copy
import os
import sys
import time
from collections import deque
from typing import Any, NamedTuple

import msgspec

from trainvitals import notices
from trainvitals.cycle.draft import Draft
from trainvitals.kernels.reading import Transfer
from trainvitals.protocol import frames, summary
from trainvitals.protocol.ring import Activity
from trainvitals.protocol.selection import Selection
from trainvitals.protocol.settings import Settings
from trainvitals.transport.identity import identify
from trainvitals.transport.link import Link
from trainvitals.transport.manifest import Manifest

_EXIT_WAIT_SECONDS = 0.7


class Standing(NamedTuple):
    """What a rank would have said of itself when it finished a draft."""

    place: frames.Place
    step_source: frames.StepSource
    selection: Selection
    heard: int
    fixed: list[str]


class Outbox:
    """One attempt's frames. A process becomes a rank only when it posts its first."""

    def __init__(self, settings: Settings, manifest: Manifest, rollbacks: int = 0) -> None:
        self._settings = settings
        self._manifest = manifest
        self.rollbacks = rollbacks
        self._process = os.urandom(8).hex()
        self._sequence = 0
        self.waiting: deque[tuple[Draft, Transfer, Standing]] = deque()
        self._identity: frames.Identity | None = None
        self._standing: Standing | None = None
        self._link: Link | None = None
        self._greeted_with: object = None
        self._cause = "", False

    def post(self, draft: Draft, standing: Standing) -> None:
        step_source = standing.step_source
        if self._identity is None:
            self._identity = identify(self._settings, step_source, self.rollbacks)
        elif self._identity.step_source == "guess" != step_source and draft.span:
            self._identity = msgspec.structs.replace(
                self._identity, step_source=step_source, numbered_from=draft.step
            )
        self.waiting.append((draft, Transfer(draft.readings), standing))
        self.send_arrived()

    def send_arrived(self) -> None:
        while self.waiting and self.waiting[0][1].arrived() and self.waiting[0][0].timed():
            draft, transfer, self._standing = self.waiting.popleft()
            transfer.finish()
            link = self._greet()
            for frame in draft.as_frames(self._process, self._next_sequence):
                link.send(frame)

    def take_changes(self) -> list[frames.Change]:
        if self._link is None:
            return []
        return self._link.take_changes()

    def incidents(self) -> list[dict[str, Any]]:
        if self._link is None:
            return []
        self._link.listen()
        return copy.deepcopy(self._link.incidents)

    def mark(self, activity: Activity) -> None:
        if self._link is not None and self._link.ring is not None:
            self._link.ring.mark(activity)

    def wind_down(self) -> bool:
        """Ends the attempt a little further on each call, never waiting. True once it is closed."""
        self.send_arrived()
        if self.waiting:
            return False
        self._say_farewell()
        if self._link is not None and not self._link.can_close():
            return False
        self.close(patient=False)
        return True

    def close(self, patient: bool = True) -> None:
        self._cause = _cause_of_exit() if patient else ("", False)
        deadline = time.monotonic() + _EXIT_WAIT_SECONDS * patient
        self.send_arrived()
        while self.waiting and time.monotonic() < deadline:
            time.sleep(0.002)
            self.send_arrived()
        # Skipping their numbers lets the daemon count the frames that a stuck device kept.
        self._sequence += len(self.waiting)
        self.waiting.clear()
        self._say_farewell()
        if self._link is not None:
            self._link.close(patient)
            self._link = None

    def abandon(self) -> None:
        if self._link is not None:
            self._link.abandon()

    def _say_farewell(self) -> None:
        if self._link is not None and self._link.farewell_at is None:
            self._greet().send(frames.Farewell(self._process, self._next_sequence(), *self._cause))

    def _greet(self) -> Link:
        assert self._identity is not None
        assert self._standing is not None
        entries = self._manifest.entries
        if self._link is None:
            ring_bytes = self._settings.ring_megabytes << 20
            frame_bytes = 1024 + 2 * len(entries) * summary.WIDTH * 8
            self._link = Link(
                self._settings.endpoint, self._process, ring_bytes, frame_bytes, self._settings.keys
            )
        contents = (len(entries), len(notices.notes), self._identity, self._standing)
        if self._link.needs_greeting() or contents != self._greeted_with:
            self._greeted_with = contents
            place, _, selection, heard, fixed = self._standing
            identity = msgspec.structs.replace(self._identity, interval=selection.interval)
            who = (self._process, self._next_sequence(), identity, place)
            said = (notices.notes, sorted(notices.failed_parts))
            listed = msgspec.Raw(msgspec.msgpack.encode(entries))
            self._link.send(frames.Greeting(*who, listed, *said, selection, heard, fixed))
        return self._link

    def _next_sequence(self) -> int:
        self._sequence += 1
        return self._sequence


def _cause_of_exit() -> tuple[str, bool]:
    """The error's class, and whether it was Ctrl-C."""
    # A script's exception has been printed by now. That of a forked child is still on its way out.
    error = sys.exception() or (None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
    if isinstance(error, SystemExit) and error.code:
        error = error.__context__
    name = type(error).__name__[: frames.MAX_NAME_LENGTH] if isinstance(error, Exception) else ""
    return name, isinstance(error, KeyboardInterrupt)
