"""One launch of a run: sees its frames through line-up, merge, detectors, metrics and archive."""

import contextlib
import logging

import numpy as np

from trainvitals.protocol.frames import Greeting, Identity, Request, StepFrame
from trainvitals_daemon.archive import runs
from trainvitals_daemon.archive.writer import AttemptWriter
from trainvitals_daemon.ingest.alarm import Alarm, Alerting
from trainvitals_daemon.ingest.peer import Peer
from trainvitals_daemon.ingest.recorder import Recorder
from trainvitals_daemon.ingest.status import AttemptStatus, RankStatus
from trainvitals_daemon.ingest.steering import Steering, live_settings
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.lineup import Lineup
from trainvitals_daemon.merge.partial import RankFrame
from trainvitals_daemon.merge.step import resolve
from trainvitals_daemon.sinks.prometheus import RunMetrics
from trainvitals_daemon.text import printable

_MAX_NOTES = 50
_MAX_NOTE_LENGTH = 1000

_log = logging.getLogger(__name__)


class Attempt:
    def __init__(
        self,
        assignment: runs.Assignment,
        greeting: Greeting,
        writer: AttemptWriter,
        metrics: RunMetrics,
        alerting: Alerting,
        now: float,
    ) -> None:
        self.assignment = assignment
        self.metrics = metrics
        self.peers: dict[int, Peer] = {}
        self.steering = Steering()
        self._first = first = greeting.identity
        self._number = assignment.record.attempt
        self._index = TensorIndex()
        self._lineup = Lineup(first.local_world_size, alerting.settings.wait_seconds, now)
        self._recorder = Recorder(writer)
        self.alarm = Alarm(assignment, greeting.selection, alerting, metrics, self._recorder, self.steering)
        self._notes: list[str] = []
        self._failures: set[tuple[int, str]] = set()
        self._steps = self._lost = 0

    @property
    def ticket(self) -> str:
        return self._first.ticket

    def is_launch_of(self, identity: Identity) -> bool:
        record = self.assignment.record
        same_job = (identity.run, identity.world_size) == (self._first.run, record.world_size)
        return same_job and runs.same_launch(record, identity) and record.rollbacks == identity.rollbacks

    def greet(self, peer: Peer, greeting: Greeting) -> None:
        rank = greeting.identity.rank
        added = self._index.register(greeting.entries[len(peer.manifest) :], greeting.place)
        peer.manifest = np.concatenate([peer.manifest, added])
        peer.greet(greeting)
        if self.peers.get(rank) is not peer:
            self.peers[rank] = peer
            self._lineup.join(rank)
        for note in greeting.notes[:_MAX_NOTES]:
            self._note(note)
        failures = {(rank, part) for part in greeting.failed_parts[:_MAX_NOTES]} - self._failures
        self._failures |= failures
        self.metrics.counts["probe_errors"] += len(failures)
        if self.assignment.record.step_source == "guess" != greeting.identity.step_source:
            with contextlib.suppress(OSError):
                runs.update_step_source(self.assignment, greeting.identity)

    def add(self, peer: Peer, frame: StepFrame) -> None:
        assert peer.greeting is not None
        peer.has_stepped |= frame.skipped is not None
        # Logs for a step that another daemon archived would replace its row with a nearly empty one.
        orphaned = self.assignment.resumed and not peer.has_stepped
        greeting = peer.greeting
        item = RankFrame(frame, greeting.identity, greeting.place, peer.manifest, greeting.selection)
        self.steering.observe(frame.step, frame.seconds)
        if orphaned or not self._lineup.add(item):
            self.count_lost(1)
        peer.unarchived.append((frame.sequence, frame.step))

    def leave(self, peer: Peer) -> None:
        assert peer.greeting is not None
        self._lineup.leave(peer.greeting.identity.rank)

    def count_lost(self, frames: int) -> None:
        self._lost += frames
        self.metrics.counts["frames_lost"] += frames

    def advance(self, now: float, force: bool = False) -> None:
        for partial, is_revision in self._lineup.release(now, force):
            merged = resolve(partial, self._index, self._lineup.finished(partial.step))
            self._steps += not is_revision
            self.metrics.observe(self._number, merged, is_revision, now)
            self._recorder.add(merged, now)
            self.alarm.observe(merged, is_revision)
            for note in merged.notes:
                self._note(note)
            self._recorder.flush(now)
        self._recorder.flush(now, force)
        for peer in self.peers.values():
            self._acknowledge(peer)

    def is_over(self) -> bool:
        return all(peer.ended for peer in self.peers.values()) and not self._lineup.is_waiting()

    def look_at_ranks(self, now: float) -> None:
        ranks = [
            it.vigil.presence(rank, it.ended, it.farewell, now) for rank, it in sorted(self.peers.items())
        ]
        self.alarm.look(ranks, len(ranks) == self._first.world_size, now)

    def grant(self, request: Request) -> int:
        """The step from which the request holds. Raises UserError."""
        values = live_settings(request.settings)
        silences = values.pop("silence", None)
        if silences is not None:
            self.alarm.check(silences)
        greetings = [peer.greeting for peer in self.peers.values() if peer.greeting]
        first_step = request.first_step or self.steering.newest_step
        if values:
            first_step = self.steering.grant(values, request.first_step, greetings)
        if silences is not None:
            self.alarm.silence(silences, request.first_step or self.steering.newest_step)
        return first_step

    def finish(self, now: float, is_over: bool) -> None:
        """Otherwise it is only the daemon that stops."""
        self.advance(now, force=True)
        self.alarm.finish(is_over)

    def status(self, finished: bool = False) -> AttemptStatus:
        live = [
            RankStatus(rank, *(peer.ring.activity[:2] if peer.ring else (None, None)))
            for rank, peer in sorted(self.peers.items())
            if not peer.ended
        ]
        where = (self.assignment.run, self._number, str(self.assignment.folder or ""), self.ticket)
        return AttemptStatus(
            *where, self._first.world_size, live, self._steps, self._lost, self._notes, finished
        )

    def _acknowledge(self, peer: Peer) -> None:
        sequence = None
        while peer.unarchived:
            step = peer.unarchived[0][1]
            if self._lineup.is_waiting(step) or self._recorder.holds(step):
                break
            sequence = peer.unarchived.popleft()[0]
        if sequence is not None:
            peer.acknowledge(sequence)

    def _note(self, text: str) -> None:
        text = printable(text[:_MAX_NOTE_LENGTH])
        if text not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.append(text)
            _log.info("%s: %s", self.assignment.run, text)
