"""Routes frames from processes to the attempts that they belong to, and retires both."""

import logging
import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainvitals.protocol import frames
from trainvitals.protocol.frames import Farewell, FrameError, Greeting, StepFrame
from trainvitals.protocol.ring import rings_beside
from trainvitals_daemon.archive import runs
from trainvitals_daemon.archive.writer import AttemptWriter
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.ingest.alarm import Alerting
from trainvitals_daemon.ingest.attempt import Attempt
from trainvitals_daemon.ingest.peer import Peer
from trainvitals_daemon.ingest.status import AttemptStatus
from trainvitals_daemon.sinks.prometheus import Metrics, RunMetrics
from trainvitals_daemon.text import printable

MAX_PROCESSES = 4096
MAX_ATTEMPTS = 256
_COMPLAINT_SECONDS = 60

_log = logging.getLogger(__name__)


class Hub:
    def __init__(self, archive: Path, socket: Path | None, metrics: Metrics, alerting: Alerting) -> None:
        self._archive = archive
        self._socket = socket
        self._alerting = alerting
        self._metrics = metrics
        self._compressor = ThreadPoolExecutor(1)
        self._peers: dict[str, Peer] = {}
        self._attempts: list[Attempt] = []
        self._attempt_of: dict[Peer, Attempt] = {}
        # Their frames may still be in the socket's queue after the ring has told all.
        self._departed: dict[str, None] = {}
        self._finished: deque[AttemptStatus] = deque(maxlen=64)
        self._complained_at: dict[str, float] = {}
        self.now = 0.0
        self.archive_error: tuple[float, str] | None = None

    def receive(self, route: bytes, message: frames.Frame | frames.Pointer) -> frames.Directions | None:
        """Returns what the sender should be told, if anything."""
        peer = self._peer(message.process)
        if peer is None:
            return None
        peer.heard_at = self.now
        self._drain(peer)
        if not isinstance(message, frames.Pointer):
            self._accept(peer, message)
        is_new, peer.route = peer.route != route, route
        lost_pointer = isinstance(message, frames.Pointer) and peer.ring is None
        attempt = self._attempt_of.get(peer)
        has_unheard = attempt is not None and attempt.steering.unheard(peer.greeting)
        if is_new or lost_pointer or peer.needs_greeting or peer.farewell or has_unheard:
            return self._directions(peer)
        return None

    def grant(self, request: frames.Request) -> int:
        """The step from which the request holds. Raises UserError."""
        named = [attempt for attempt in self._attempts if attempt.assignment.run == request.run]
        if not named:
            raise UserError(f"no live run is called {request.run!r}")
        first_step = named[-1].grant(request)
        _log.info("%s: %s from step %d", request.run, printable(str(request.settings)), first_step)
        return first_step

    def announcements(self) -> Iterator[tuple[bytes, frames.Directions]]:
        """News goes out at once, since a rank in a long step would otherwise hear a step later."""
        for attempt in self._attempts:
            for peer in attempt.peers.values() if attempt.steering.take_news() else ():
                if peer.route is not None and not peer.ended:
                    yield peer.route, self._directions(peer)

    def sweep(self, finished_ticket: str = "") -> None:
        """Reads every ring, also those whose pointers never came, and notices who has gone."""
        for process in rings_beside(self._socket) if self._socket else ():
            self._peer(process, needs_ring=True)
        for peer in [peer for peer in self._peers.values() if not peer.ended]:
            # Asked before reading, so that nothing can be written after the last read.
            gone = peer.is_gone(self.now)
            self._drain(peer)
            attempt = self._attempt_of.get(peer)
            peer.ended = gone or (attempt is not None and attempt.ticket == finished_ticket != "")
            if attempt is not None:
                attempt.count_lost(peer.take_lost())
                if peer.ended:
                    attempt.leave(peer)
            elif peer.ended:
                self._forget(peer)
        for attempt in list(self._attempts):
            attempt.advance(self.now, force=attempt.ticket == finished_ticket != "")
            attempt.look_at_ranks(self.now)
            if attempt.is_over():
                self._finish(attempt)
        self._metrics.drop_finished(self.now)

    def advance(self) -> None:
        for attempt in self._attempts:
            attempt.advance(self.now)

    def statuses(self) -> list[AttemptStatus]:
        return [*self._finished, *(attempt.status() for attempt in self._attempts)]

    def reject(self, reason: str, detail: object) -> None:
        self._metrics.rejected[reason] += 1
        self._complain(reason, f"dropped a frame: {detail}")

    def close(self) -> None:
        """Archives all there is. Rings of live ranks stay for the next daemon."""
        self.sweep()
        for attempt in list(self._attempts):
            attempt.advance(self.now, force=True)
            if attempt.is_over():
                self._finish(attempt)
            else:
                attempt.finish(self.now, is_over=False)
        for peer in self._peers.values():
            peer.close(remove_ring=peer.ended)
        self._compressor.shutdown()

    def _directions(self, peer: Peer) -> frames.Directions:
        directions = frames.Directions(peer.ring is not None, peer.needs_greeting, peer.farewell is not None)
        if attempt := self._attempt_of.get(peer):
            directions.changes = attempt.steering.unheard(peer.greeting)
            directions.incidents = attempt.alarm.open_rows()
            # One rank speaks for the node.
            if peer is next((it for _, it in sorted(attempt.peers.items()) if not it.ended), None):
                directions.lines = attempt.alarm.take_lines()
        return directions

    def _peer(self, process: str, needs_ring: bool = False) -> Peer | None:
        if process not in self._peers and process not in self._departed:
            if len(self._peers) >= MAX_PROCESSES:
                self.reject("over_limit", f"a daemon serves at most {MAX_PROCESSES} processes")
                return None
            peer = Peer(process, self._socket, self.now)
            if peer.ring is not None or not needs_ring:
                self._peers[process] = peer
        return self._peers.get(process)

    def _drain(self, peer: Peer) -> None:
        for data in peer.ring.read() if peer.ring else ():
            try:
                frame = frames.decode(data)
                if not isinstance(frame, frames.Frame) or frame.process != peer.process:
                    raise FrameError("malformed", "it does not belong in this ring")
                self._accept(peer, frame)
            except FrameError as error:
                self.reject(error.reason, error)

    def _accept(self, peer: Peer, frame: frames.Frame) -> None:
        is_new = peer.is_new(frame.sequence)
        self._metrics.counts["frames_received"] += is_new
        if isinstance(frame, Greeting):
            # One that an earlier daemon has seen still explains the frames after it.
            if peer.greeting is None or frame.sequence > peer.greeting.sequence:
                self._greet(peer, frame)
        elif isinstance(frame, Farewell):
            peer.farewell = frame
        elif isinstance(frame, StepFrame) and is_new:
            peer.park(frame)
        while (explained := peer.next_explained()) is not None:
            self._attempt_of[peer].add(peer, explained)

    def _greet(self, peer: Peer, greeting: Greeting) -> None:
        before = peer.greeting and peer.greeting.identity
        if before and (before.rank, before.world_size) != (
            greeting.identity.rank,
            greeting.identity.world_size,
        ):
            raise FrameError("malformed", "a process changed its rank")
        attempt = self._attempt_of.get(peer) or self._find_attempt(greeting)
        if attempt is not None:
            attempt.greet(peer, greeting)
            self._attempt_of[peer] = attempt

    def _find_attempt(self, greeting: Greeting) -> Attempt | None:
        identity = greeting.identity
        launches = [attempt for attempt in self._attempts if attempt.is_launch_of(identity)]
        for attempt in launches:
            if identity.rank not in attempt.peers:
                return attempt
        if len(self._attempts) >= MAX_ATTEMPTS:
            self.reject("over_limit", f"a daemon serves at most {MAX_ATTEMPTS} runs at once")
            return None
        try:
            assignment = runs.assign(self._archive, identity, fresh=bool(launches))
        except (OSError, UserError) as error:
            self._archive_failed(error)
            # Alerts and metrics do not depend on the disk.
            name = printable(identity.run if identity.named else f"{identity.run}-{identity.launch[:4]}")
            assignment = runs.Assignment(name, None, runs.new_record(identity, 1), resumed=False)
        metrics = self._metrics.runs.setdefault(assignment.run, RunMetrics())
        metrics.live_attempts += 1
        writer = AttemptWriter(assignment, self._compressor, self._archive_failed)
        self._attempts.append(Attempt(assignment, greeting, writer, metrics, self._alerting, self.now))
        _log.info(
            "%s: attempt %d, world size %d", assignment.run, assignment.record.attempt, identity.world_size
        )
        return self._attempts[-1]

    def _finish(self, attempt: Attempt) -> None:
        self._attempts.remove(attempt)
        attempt.finish(self.now, is_over=True)
        attempt.metrics.live_attempts -= 1
        attempt.metrics.idle_since = self.now
        self._finished.append(attempt.status(finished=True))
        for peer in attempt.peers.values():
            self._forget(peer)
        _log.info("%s: attempt %d has ended", attempt.assignment.run, attempt.assignment.record.attempt)

    def _forget(self, peer: Peer) -> None:
        del self._peers[peer.process]
        self._attempt_of.pop(peer, None)
        # One that merely fell silent may speak again.
        if peer.farewell or peer.ring is not None:
            self._departed[peer.process] = None
            if len(self._departed) > 4 * MAX_PROCESSES:
                del self._departed[next(iter(self._departed))]
        peer.close(remove_ring=True)

    def _archive_failed(self, error: Exception) -> None:
        self._metrics.counts["archive_errors"] += 1
        self.archive_error = self.now, f"cannot write the archive: {error}"
        self._complain("archive", self.archive_error[1])

    def _complain(self, topic: str, text: str) -> None:
        if self.now - self._complained_at.get(topic, -math.inf) >= _COMPLAINT_SECONDS:
            self._complained_at[topic] = self.now
            _log.warning("%s", printable(text[:500]))
