"""One launch of a run: sees its frames through line-up and merge to the archive, detectors or root."""

import contextlib

import numpy as np

from trainvitals.protocol.frames import Entry, FrameError, Greeting, Identity, Request, StepFrame
from trainvitals.protocol.selection import Selection
from trainvitals_daemon.archive import runs
from trainvitals_daemon.archive.tail import read_tail
from trainvitals_daemon.archive.writer import AttemptWriter
from trainvitals_daemon.detectors.presence import Presence
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.fanin.messages import Parcel, Roll
from trainvitals_daemon.fanin.parcels import Packer
from trainvitals_daemon.fanin.relay import Relay
from trainvitals_daemon.fanin.remote import Remote
from trainvitals_daemon.fanin.shelf import Shelf
from trainvitals_daemon.ingest.alarm import Alarm
from trainvitals_daemon.ingest.peer import Peer
from trainvitals_daemon.ingest.recorder import Recorder
from trainvitals_daemon.ingest.roster import Roster
from trainvitals_daemon.ingest.services import Services
from trainvitals_daemon.ingest.status import AttemptStatus, RankStatus
from trainvitals_daemon.ingest.steering import Steering, live_settings
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.lineup import Lineup
from trainvitals_daemon.merge.partial import PartialStep, RankFrame
from trainvitals_daemon.merge.step import resolve
from trainvitals_daemon.sinks.prometheus import RunMetrics


class Attempt:
    def __init__(
        self,
        assignment: runs.Assignment,
        first: Identity,
        selection: Selection,
        metrics: RunMetrics,
        services: Services,
        now: float,
    ) -> None:
        settings, record = services.settings, assignment.record
        self.assignment, self.metrics = assignment, metrics
        self.ticket, self.owner = first.ticket, first.uid
        self.roster = Roster(assignment.run, metrics)
        # One that forwards logs no alert itself.
        self.steering = Steering(services.echoes or services.uplink is not None)
        self._first, self._selection, self._upstream = first, selection, settings.upstream
        self._index = TensorIndex()
        self._packer = Packer(self._index)
        label = f"{assignment.run}:{record.attempt}:{record.launch}"
        self._shelf = shelf = Shelf(services.shelves, label, self._packer) if services.shelves else None
        expected = first.world_size if shelf else first.local_world_size
        self._lineup = Lineup(expected, settings.wait_seconds, now, shelf)
        folder = runs.node_folder(assignment, settings.endpoint if services.uplink else None)
        writer = AttemptWriter(folder, record.attempt, services.housekeeper, services.archive_failed)
        tail = read_tail(folder, record.attempt) if folder and assignment.resumed else {}
        self._recorder = Recorder(writer, tail, forwards=services.uplink is not None)
        self._relay = services.uplink and Relay(services.uplink, self._packer)
        parts = (metrics, self._recorder, self.steering)
        self._alarm = None if self._relay else Alarm(assignment, folder, selection, services, *parts)
        self._steps, self._is_over = 0, False

    def is_launch_of(self, identity: Identity) -> bool:
        record, first = self.assignment.record, self._first
        same_job = (identity.run, identity.world_size, identity.uid) == (
            first.run,
            record.world_size,
            first.uid,
        )
        return same_job and runs.same_attempt(record, identity)

    def greet(self, peer: Peer, greeting: Greeting, new_entries: list[Entry]) -> None:
        rank = greeting.identity.rank
        added = self._index.register(new_entries, greeting.place)
        peer.manifest = np.concatenate([peer.manifest, added])
        peer.greet(greeting)
        if not self.roster.peers:
            # Another node's step may have come first, with the ticket of that node's `run`.
            self.ticket = greeting.identity.ticket
        if self.roster.members.get(rank) is not peer:
            self.roster.add(rank, peer)
            self._lineup.join(rank)
        for note in greeting.notes:
            self.roster.note(note)
        self.roster.count_failures(rank, greeting.failed_parts)
        self.roster.fixed.update(greeting.fixed)
        self._hear(greeting.identity, greeting.selection)

    def add(self, peer: Peer, frame: StepFrame) -> None:
        greeting = peer.greeting
        assert greeting is not None
        item = RankFrame(frame, greeting.identity, greeting.place, peer.manifest, greeting.selection)
        self._line_up(PartialStep(frame.step, {item.key: item}))
        peer.unarchived.append((frame.sequence, frame.step))

    def take_parcel(self, parcel: Parcel, now: float) -> None:
        if any(member.identity.world_size != self._first.world_size for member in parcel.members):
            raise FrameError("malformed", "a process changed its world")
        partial = self._packer.unpack(parcel)
        for member in parcel.members:
            rank, process = member.identity.rank, member.frames[0].frame.process
            if process not in self.roster.processes:
                self.roster.add(rank, Remote(process, Presence(rank, None), now))
        self._hear(parcel.members[0].identity, parcel.selections[0])
        self._line_up(partial)

    def take_roll(self, node: str, roll: Roll, age: float, now: float) -> None:
        self.roster.take_roll(node, roll, age, now)

    def advance(self, now: float, force: bool = False) -> None:
        for partial, is_revision in self._lineup.release(now, force):
            finished = self._lineup.finished(partial.step)
            merged = resolve(partial, self._index, finished)
            novelty = self._recorder.compare(merged)
            if self._relay and novelty in ("new", "apart"):
                self._relay.forward(partial, finished)
            elif novelty == "apart":
                self.roster.count_lost(1)
            if novelty == "new":
                is_first = not (is_revision or self._recorder.has_written(merged.step))
                self._steps += is_first
                self.metrics.observe(self.assignment.record.attempt, merged, not is_first, now)
                self._recorder.add(merged, now)
            if self._alarm and novelty in ("new", "same"):
                self._alarm.observe(merged, is_revision)
            for note in merged.notes:
                self.roster.note(note)
            self._recorder.flush(now)
        self._recorder.flush(now, force)

    def sweep(self, now: float, force: bool) -> bool:
        """Notices who has gone or stands still. True if the attempt is over."""
        ended = [rank for rank, member in self.roster.members.items() if member.has_ended(now)]
        for rank in ended:
            self._lineup.leave(rank)
        self.advance(now, force)
        self._acknowledge()
        if self._alarm:
            self._alarm.look(self.roster.presences(now), self._first.world_size, now)
        return len(ended) == len(self.roster.members) and not self._lineup.is_waiting()

    def holds(self, step: int | None) -> bool:
        """Whether a daemon that took over from this one would need that step's frames, or with None, any."""
        return not self._is_over and (step is None or self._lineup.holds(step) or self._recorder.holds(step))

    def grant(self, request: Request) -> int:
        """The step from which the request holds. Raises UserError."""
        if self._alarm is None:
            raise UserError(
                f"this daemon only forwards; give the root's address: --endpoint {self._upstream} --keys DIR"
            )
        values = live_settings(request.settings)
        if min(values.get("ranks", ()), default=0) >= (size := self._first.world_size):
            raise UserError(f"the job has none of these ranks; its last is {size - 1}")
        silences = values.pop("silence", None)
        self._alarm.check(silences or ())
        from_step = first_step = request.first_step or self.steering.newest_step
        if values:
            first_step = self.steering.grant(values, request.first_step, self._selection, self.roster.fixed)
        if silences is not None:
            self._alarm.silence(silences, from_step)
        return first_step

    def finish(self, now: float, is_over: bool) -> None:
        """Otherwise it is only the daemon that stops."""
        self.advance(now, force=True)
        if is_over:
            self._lineup.close()
            if self._shelf:
                # A node sends a restarted root steps that were whole already, and no other will follow.
                for step in filter(self._recorder.is_whole, self._shelf.steps()):
                    self._shelf.discard(step)
            if self._relay and self.roster.members:
                self._relay.close(self.roster.roll(now))
        self._acknowledge()
        self._is_over = is_over
        if self._alarm:
            self._alarm.finish(is_over)

    def status(self, now: float, finished: bool = False) -> AttemptStatus:
        ranks = [] if finished else [it for it in self.roster.presences(now) if it.ending is None]
        live = [RankStatus(it.rank, *(it.activity[:2] if it.activity else (None, None))) for it in ranks]
        where = (self.assignment.run, self.assignment.record.attempt, str(self.assignment.folder or ""))
        size, roster = self._first.world_size, self.roster
        has_had_time = self._steps > self._first.interval
        return AttemptStatus(
            *where,
            self.ticket,
            size,
            live,
            self._steps,
            roster.lost,
            [*roster.notes, *(self._alarm.idle_rules() if self._alarm and has_had_time else ())],
            finished,
            bool(self._upstream),
            self._alarm.open_incidents() if self._alarm and not finished else [],
        )

    def _hear(self, identity: Identity, selection: Selection) -> None:
        self._selection = selection
        if self.assignment.record.step_source == "guess" != identity.step_source:
            with contextlib.suppress(OSError):
                runs.update_step_source(self.assignment, identity)

    def _line_up(self, partial: PartialStep) -> None:
        own = [item.frame for item in partial.frames.values() if not item.is_carrier]
        self.steering.observe(partial.step, own[-1].seconds if own else None)
        if self._lineup.add(partial):
            return
        if self._relay:
            # Too late for this daemon's own row, but the root has it on its shelf.
            self._relay.forward(partial, self._lineup.finished(partial.step))
        else:
            # A node that never heard that a whole step had arrived sends it again.
            is_repeat = self._recorder.is_whole(partial.step) and any(it.skipped is not None for it in own)
            self.roster.count_lost(0 if is_repeat else len(own))

    def _acknowledge(self) -> None:
        for peer in self.roster.peers.values():
            sequence = None
            while peer.unarchived and not self.holds(peer.unarchived[0][1]):
                sequence = peer.unarchived.popleft()[0]
            if sequence is not None:
                peer.acknowledge(sequence)
