"""This node's ranks: routes their frames to the attempts that they belong to, and notices who has gone."""

import math
from collections.abc import Iterator
from pathlib import Path

import msgspec

from trainvitals.protocol import frames
from trainvitals.protocol.frames import Directions, Farewell, FrameError, Greeting, StepFrame
from trainvitals.protocol.ring import rings_beside
from trainvitals_daemon.ingest.access import may_act_for
from trainvitals_daemon.ingest.attempt import Attempt
from trainvitals_daemon.ingest.attempts import Attempts
from trainvitals_daemon.ingest.peer import MAX_MESSAGES_PER_SECOND, Peer
from trainvitals_daemon.ingest.services import Services

MAX_PROCESSES = 4096


class Hub:
    def __init__(self, socket: Path | None, attempts: Attempts, services: Services) -> None:
        self._socket, self._attempts, self._services = socket, attempts, services
        self._peers: dict[str, Peer] = {}
        self._attempt_of: dict[Peer, Attempt] = {}
        # Their frames may still be in the socket's queue after the ring has told all.
        self._departed: dict[str, None] = {}

    def receive(
        self, route: bytes, message: frames.Frame | frames.Pointer, uid: int | None, now: float
    ) -> Directions | None:
        """Returns what the sender should be told, if anything."""
        peer = self._peer(message.process, now, uid)
        if peer is None:
            return None
        if not may_act_for(uid, peer.uid):
            raise FrameError("forbidden", f"user {uid} spoke for another's process")
        if not peer.may_speak(now):
            raise FrameError("over_limit", f"a process may send {MAX_MESSAGES_PER_SECOND} messages a second")
        self._drain(peer, now)
        if not isinstance(message, frames.Pointer):
            self._accept(peer, message, now)
        is_new, peer.route = peer.route != route, route
        lost_pointer = isinstance(message, frames.Pointer) and peer.ring is None
        attempt = self._attempt_of.get(peer)
        has_unheard = attempt is not None and attempt.steering.unheard(peer.greeting)
        if is_new or lost_pointer or peer.needs_greeting or peer.farewell or has_unheard:
            return self._directions(peer)
        return None

    def announcements(self, attempt: Attempt) -> Iterator[tuple[bytes, Directions]]:
        for peer in attempt.roster.peers.values():
            if peer.route is not None and not peer.ended:
                yield peer.route, self._directions(peer)

    def sweep(self, now: float, finished: list[Attempt]) -> None:
        """Reads every ring, also those whose pointers never came. The ranks of `finished` have exited."""
        rings = rings_beside(self._socket) if self._socket else {}
        for process in sorted(rings.keys() - self._peers.keys(), key=lambda it: _last_written(rings[it])):
            if len(self._peers) < MAX_PROCESSES:
                self._peer(process, now, None, needs_ring=True)
        for peer in [peer for peer in self._peers.values() if not peer.ended]:
            # Asked before reading, so that nothing can be written after the last read.
            gone = peer.is_gone(now)
            self._drain(peer, now)
            attempt = self._attempt_of.get(peer)
            peer.ended = gone or attempt in finished
            if attempt is not None:
                attempt.roster.count_lost(peer.take_lost())
            elif peer.ended:
                self._forget(peer)

    def release(self, attempt: Attempt) -> None:
        for peer in attempt.roster.peers.values():
            self._forget(peer)

    def close(self) -> None:
        """The rings of attempts that are not over stay for the next daemon."""
        for peer in self._peers.values():
            peer.close(remove_ring=False)

    def _directions(self, peer: Peer) -> Directions:
        directions = Directions(peer.ring is not None, peer.needs_greeting, peer.farewell is not None)
        if attempt := self._attempt_of.get(peer):
            directions.changes = attempt.steering.unheard(peer.greeting)
            directions.incidents = attempt.steering.incidents
            # One rank speaks for the node.
            if peer is next((it for _, it in sorted(attempt.roster.peers.items()) if not it.ended), None):
                directions.lines = attempt.steering.take_lines()
        return directions

    def _peer(self, process: str, now: float, uid: int | None, needs_ring: bool = False) -> Peer | None:
        if process not in self._peers and process not in self._departed:
            if len(self._peers) >= MAX_PROCESSES:
                raise FrameError("over_limit", f"a daemon serves at most {MAX_PROCESSES} processes")
            peer = Peer(process, self._socket, uid, now)
            if peer.ring is not None or not needs_ring:
                self._peers[process] = peer
        return self._peers.get(process)

    def _drain(self, peer: Peer, now: float) -> None:
        for data in peer.ring.read() if peer.ring else ():
            try:
                frame = frames.decode(data)
                if not isinstance(frame, frames.Frame) or frame.process != peer.process:
                    raise FrameError("malformed", "it does not belong in this ring")
                self._accept(peer, frame, now)
            except FrameError as error:
                self._services.reject(error.reason, error)

    def _accept(self, peer: Peer, frame: frames.Frame, now: float) -> None:
        is_new = peer.is_new(frame.sequence)
        self._services.metrics.counts["frames_received"] += is_new
        if isinstance(frame, Greeting):
            # One that an earlier daemon has seen still explains the frames after it.
            if peer.greeting is None or frame.sequence > peer.greeting.sequence:
                self._greet(peer, frame, now)
        elif isinstance(frame, Farewell):
            peer.farewell = frame
        elif isinstance(frame, StepFrame) and is_new:
            peer.park(frame)
        while (explained := peer.next_explained()) is not None:
            self._attempt_of[peer].add(peer, explained)

    def _greet(self, peer: Peer, greeting: Greeting, now: float) -> None:
        # What the kernel says of the user goes before what the process does.
        if peer.uid is not None:
            greeting.identity = msgspec.structs.replace(greeting.identity, uid=peer.uid)
        identity, before = greeting.identity, peer.greeting and peer.greeting.identity
        if before and (before.rank, before.world_size) != (identity.rank, identity.world_size):
            raise FrameError("malformed", "a process changed its rank")
        entries = peer.new_entries(greeting)
        attempt = self._attempt_of.get(peer) or self._attempts.join(
            identity, greeting.selection, peer.process, now
        )
        attempt.greet(peer, greeting, entries)
        self._attempt_of[peer] = attempt

    def _forget(self, peer: Peer) -> None:
        del self._peers[peer.process]
        self._attempt_of.pop(peer, None)
        # One that merely fell silent may speak again.
        if peer.farewell or peer.ring is not None:
            self._departed[peer.process] = None
            if len(self._departed) > 4 * MAX_PROCESSES:
                del self._departed[next(iter(self._departed))]
        peer.close(remove_ring=True)


def _last_written(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return math.inf
