"""The session's way out. A job that goes back to an earlier step gets a new outbox, as a new attempt."""

import contextlib
import threading
from typing import Any

from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.protocol.frames import Change
from trainvitals.protocol.ring import Activity
from trainvitals.protocol.settings import Settings
from trainvitals.transport.manifest import Manifest
from trainvitals.transport.outbox import Outbox, Standing

PART = "transport"


class Sender:
    def __init__(self, settings: Settings, manifest: Manifest) -> None:
        self._settings = settings
        self._manifest = manifest
        self._outbox = Outbox(settings, manifest)
        self._earlier: list[Outbox] = []
        # Scripts log and evaluate on other threads, and a ZeroMQ socket is not thread-safe.
        self._lock = threading.RLock()

    @guarded(PART)
    def post(self, draft: Draft, standing: Standing) -> None:
        with self._lock:
            self._outbox.post(draft, standing)

    @guarded(PART)
    def take_changes(self) -> list[Change]:
        """What the daemon has announced since the last call."""
        with self._lock:
            return self._outbox.take_changes()

    def poll(self) -> None:
        if self._earlier or self._outbox.waiting:
            self._send_arrived()

    @guarded(PART)
    def incidents(self) -> list[dict[str, Any]]:
        with self._lock:
            return self._outbox.incidents()

    def mark(self, activity: Activity) -> None:
        with contextlib.suppress(OSError):
            self._outbox.mark(activity)

    def begin_attempt(self) -> None:
        self._earlier.append(self._outbox)
        self._outbox = Outbox(self._settings, self._manifest, self._outbox.rollbacks + 1)

    @guarded(PART)
    def close(self) -> None:
        with self._lock:
            self._outbox.close()
            for outbox in self._earlier:
                outbox.close(patient=False)

    def abandon(self) -> None:
        for outbox in (*self._earlier, self._outbox):
            outbox.abandon()

    @guarded(PART)
    def _send_arrived(self) -> None:
        with self._lock:
            self._earlier = [outbox for outbox in self._earlier if not outbox.wind_down()]
            self._outbox.send_arrived()
