"""One attempt's incidents: finds them, and tells the log, the archive, the metrics, receivers and ranks."""

import contextlib
import logging
import statistics
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from trainvitals.protocol.alerting import Silence, check_silences
from trainvitals.protocol.selection import Selection
from trainvitals_daemon.archive.format import STATE_PREFIX
from trainvitals_daemon.archive.reader import end_losses
from trainvitals_daemon.archive.runs import Assignment
from trainvitals_daemon.detectors import hang, memory, rank_lost
from trainvitals_daemon.detectors.diagnosis import NUMERICAL_KINDS
from trainvitals_daemon.detectors.incidents import Event, Incidents, describe
from trainvitals_daemon.detectors.presence import Presence
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.ingest.recorder import Recorder
from trainvitals_daemon.ingest.services import Services
from trainvitals_daemon.ingest.steering import Steering
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.merge.window import RECENT_STEPS
from trainvitals_daemon.sinks.prometheus import RunMetrics

_TIMED_STEPS = 64
_SAVE_SECONDS, _SAVING_SHARE = 2.0, 0.005

_log = logging.getLogger(__name__)


class Alarm:
    def __init__(
        self,
        assignment: Assignment,
        node_folder: Path | None,
        job: Selection,
        services: Services,
        metrics: RunMetrics,
        recorder: Recorder,
        steering: Steering,
    ) -> None:
        """The job's rules and silences add to the daemon's."""
        self._run, self._attempt = assignment.run, assignment.record.attempt
        self._services, self._metrics, self._recorder, self._steering = services, metrics, recorder, steering
        own = services.settings
        self._rules = tuple({rule.name: rule for rule in (*own.rules, *job.rules)}.values())
        self._standing_silences = (*own.silence, *job.silence)
        earlier = end_losses(assignment.folder, self._attempt - 1) if assignment.folder else None
        self._incidents = Incidents(self._rules, self._standing_silences, earlier)
        metrics.kinds = tuple(dict.fromkeys((*metrics.kinds, *(rule.name for rule in self._rules))))
        self._step_seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._set_silences: tuple[Silence, ...] = ()
        self._state_path = node_folder and node_folder / f"{STATE_PREFIX}{self._attempt:04}"
        self._judged_up_to, self._save_at, self._is_saved = -1, 0.0, True
        self._is_over = False
        if assignment.resumed:
            self._restore()

    def observe(self, merged: MergedStep, is_revision: bool) -> None:
        # A daemon that has taken over is given the latest steps again.
        is_revision, self._is_saved = is_revision or merged.step <= self._judged_up_to, False
        is_old = merged.step < (self._incidents.latest_step or 0) - RECENT_STEPS
        if is_old and merged.row["missing_ranks"]:
            # It would be measured against a much later baseline, and a whole row is yet to come.
            return
        if not is_revision and merged.row["step_seconds"]:
            self._step_seconds.append(merged.row["step_seconds"])
        self._publish(self._incidents.observe(merged, is_revision))
        for incident in self._incidents.open:
            self._recorder.keep_detail(incident.step, incident.last_step)

    def look(self, ranks: Sequence[Presence], world_size: int, now: float) -> None:
        all_here = len(ranks) == world_size and not any(rank.is_cut_off for rank in ranks)
        kinds = {incident.kind for incident in self._incidents.open}
        # A node that sends its last steps again brings old news, unless a rank of it still lives.
        self._is_over &= not any(rank.activity and rank.ending is None for rank in ranks)
        if rank_lost.KIND in kinds or self._is_over:
            pass
        elif lost := rank_lost.find_lost(ranks, all_here, now):
            # A job that hung until its launcher killed it has been paged for.
            if hang.KIND not in kinds:
                self._publish(self._incidents.report(rank_lost.KIND, lost))
        elif self._step_seconds:
            unit, usual = self._services.settings.hang_seconds, statistics.median(self._step_seconds)
            finding = hang.find_hang(ranks, all_here, unit, usual)
            # It is over when the job moves, not when a rank leaves or this daemon has only just come.
            if finding or any(rank.is_moving for rank in ranks):
                self._publish(self._incidents.report(hang.KIND, finding))
        if not self._is_saved and now >= self._save_at:
            self._save()

    def open_incidents(self) -> list[str]:
        return [describe(incident.row()) for incident in self._incidents.open]

    def idle_rules(self) -> list[str]:
        return [
            f"rule {rule.name} has found no {rule.statistic} of {rule.signal} {rule.glob!r} to read"
            for rule in self._rules
            if not self._incidents.has_read(rule.name)
        ]

    def check(self, silences: tuple[Silence, ...]) -> None:
        try:
            check_silences(silences, self._rules)
        except ValueError as error:
            raise UserError(str(error)) from error

    def silence(self, silences: tuple[Silence, ...], from_step: int) -> None:
        """Adds to the silences given so far, or with none takes back all but those in the settings."""
        added = (silence._replace(first_step=silence.first_step or from_step) for silence in silences)
        self._set_silences = tuple(dict.fromkeys((*self._set_silences, *added))) if silences else ()
        self._incidents.silences = (*self._standing_silences, *self._set_silences)
        self._save()

    def finish(self, is_over: bool) -> None:
        if not is_over:
            self._save()
            return
        self._publish(self._incidents.finish())
        self._metrics.open_incidents.pop(self._attempt, None)
        self._services.notifier.end_attempt(self._run, self._attempt)
        self._is_over = True
        if self._services.shelves:
            # A node may yet bring steps, which must not page again.
            self._save()
        elif self._state_path is not None:
            with contextlib.suppress(OSError):
                self._state_path.unlink()

    def _restore(self) -> None:
        try:
            saved = memory.loads(self._state_path.read_bytes()) if self._state_path else None
        except OSError:
            return
        if saved is not None:
            state, self._set_silences, self._step_seconds, self._is_over = saved
            self._incidents.restore(state)
            self._incidents.silences = (*self._standing_silences, *self._set_silences)
            self._judged_up_to = self._incidents.latest_step or 0
            for incident in () if self._is_over else self._incidents.open:
                # Alertmanager would take the silence for its end.
                self._services.notifier.publish(self._run, self._attempt, Event("explained", incident.row()))
            self._show_open()

    def _save(self) -> None:
        if self._state_path is None:
            return
        started, draft = time.monotonic(), self._state_path.with_suffix(".new")
        # A full disk has been reported by the archive's writer.
        with contextlib.suppress(OSError):
            draft.parent.mkdir(parents=True, exist_ok=True)
            state = self._incidents.state(), self._set_silences, self._step_seconds, self._is_over
            draft.write_bytes(memory.dumps(state))
            draft.replace(self._state_path)
        self._save_at = started + max(_SAVE_SECONDS, (time.monotonic() - started) / _SAVING_SHARE)
        self._is_saved = True

    def _show_open(self) -> None:
        incidents = self._incidents.open
        self._steering.incidents = [{"attempt": self._attempt} | incident.row() for incident in incidents]
        self._steering.has_news = True
        self._metrics.open_incidents[self._attempt] = [(it.kind, it.finding.severity) for it in incidents]

    def _publish(self, events: list[Event]) -> None:
        for event in events:
            row = event.row
            self._recorder.write_alert(row)
            self._services.notifier.publish(self._run, self._attempt, event)
            if event.change == "raised":
                self._raise(row)
            elif event.change == "ended":
                _log.info("%s: %s ended at step %d", self._run, row["kind"], row["end_step"])
        if events:
            self._show_open()
            # A daemon that took over from an older state would page again.
            self._save()

    def _raise(self, row: Row) -> None:
        self._metrics.incidents[row["kind"], row["severity"]] += 1
        _log.warning("%s: %s", self._run, describe(row))
        self._steering.say(describe(row))
        self._recorder.keep_detail(row["step"], row["raised_step"])
        if row["kind"] in NUMERICAL_KINDS:
            self._recorder.keep_steps(self._steering.deepen(self._services.settings.incident_signals))
