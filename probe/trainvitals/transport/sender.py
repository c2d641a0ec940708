"""The session's way out. A job that goes back to an earlier step gets a new outbox, as a new attempt."""

from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.protocol.frames import Place, StepSource
from trainvitals.protocol.settings import Settings
from trainvitals.transport.manifest import Manifest
from trainvitals.transport.outbox import Outbox

PART = "transport"


class Sender:
    def __init__(self, settings: Settings, manifest: Manifest) -> None:
        self._settings = settings
        self._manifest = manifest
        self._outboxes = [Outbox(settings, manifest)]

    @guarded(PART)
    def post(self, draft: Draft, place: Place, step_source: StepSource) -> None:
        self._outboxes[-1].post(draft, place, step_source)

    def poll(self) -> None:
        if len(self._outboxes) > 1 or self._outboxes[0].waiting:
            self._send_arrived()

    @guarded(PART)
    def mark(self, step: int, phase: str) -> None:
        self._outboxes[-1].mark(step, phase)

    def begin_attempt(self) -> None:
        self._outboxes.append(Outbox(self._settings, self._manifest, self._outboxes[-1].rollbacks + 1))

    @guarded(PART)
    def close(self) -> None:
        for outbox in self._outboxes:
            outbox.close()

    def abandon(self) -> None:
        for outbox in self._outboxes:
            outbox.abandon()

    @guarded(PART)
    def _send_arrived(self) -> None:
        for outbox in self._outboxes:
            outbox.send_arrived()
        while len(self._outboxes) > 1 and not self._outboxes[0].waiting:
            self._outboxes.pop(0).close()
