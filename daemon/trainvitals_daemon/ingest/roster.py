"""An attempt's ranks, on this node and on others, with what they have had to say."""

import logging
import time

from trainvitals.protocol.frames import FrameError
from trainvitals_daemon.detectors.presence import Presence
from trainvitals_daemon.fanin.messages import Roll
from trainvitals_daemon.fanin.relay import sighting
from trainvitals_daemon.fanin.remote import Remote
from trainvitals_daemon.ingest.peer import Peer
from trainvitals_daemon.sinks.prometheus import RunMetrics
from trainvitals_daemon.text import printable

_MAX_NOTES = 50
_MAX_NOTE_LENGTH = 1000

_log = logging.getLogger(__name__)


class Roster:
    def __init__(self, run: str, metrics: RunMetrics) -> None:
        self._run, self._metrics = run, metrics
        self.members: dict[int, Peer | Remote] = {}
        self.peers: dict[int, Peer] = {}
        self.processes: dict[str, int] = {}
        self.notes: list[str] = []
        # What some rank could not change without recompiling.
        self.fixed: set[str] = set()
        self.lost = 0
        # By rank and part for this node's ranks, and as counts by node for the others.
        self._failures: set[tuple[int, str]] = set()
        self._counted: dict[str, tuple[int, int]] = {}

    def has_room_for(self, rank: int, process: str) -> bool:
        return rank not in self.members or self.members[rank].process == process

    def add(self, rank: int, member: Peer | Remote) -> None:
        if not self.has_room_for(rank, member.process):
            raise FrameError("malformed", f"two processes claim rank {rank}")
        self.members[rank], self.processes[member.process] = member, rank
        if isinstance(member, Peer):
            self.peers[rank] = member

    def presences(self, now: float) -> list[Presence]:
        return [member.presence(now) for _, member in sorted(self.members.items())]

    def note(self, text: str) -> None:
        text = printable(text[:_MAX_NOTE_LENGTH])
        if text not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.append(text)
            _log.info("%s: %s", self._run, text)

    def count_lost(self, frames: int) -> None:
        self.lost += frames
        self._metrics.counts["frames_lost"] += frames

    def count_failures(self, rank: int, parts: list[str]) -> None:
        failures = {(rank, part) for part in parts} - self._failures
        self._failures |= failures
        self._metrics.counts["probe_errors"] += len(failures)

    def roll(self, now: float) -> Roll:
        sightings = [sighting(member.process, member.presence(now), now) for member in self.members.values()]
        failures = len(self._failures) + sum(failures for _, failures in self._counted.values())
        return Roll(sightings, time.time(), self.notes, sorted(self.fixed), self.lost, failures)

    def take_roll(self, node: str, roll: Roll, age: float, now: float) -> None:
        for each in roll.sightings:
            member = self.members.get(self.processes.get(each.process, -1))
            if isinstance(member, Remote):
                member.sight(each.presence, age, now)
                member.is_closed |= roll.closing
        for note in roll.notes:
            self.note(note)
        self.fixed.update(roll.fixed)
        # A restarted node counts from 0 again.
        lost, failures = self._counted.get(node, (0, 0))
        self.count_lost(roll.lost - lost * (roll.lost >= lost))
        self._metrics.counts["probe_errors"] += max(roll.failures - failures, 0)
        self._counted[node] = roll.lost, max(roll.failures, failures)
