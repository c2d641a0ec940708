"""One attempt's incidents: finds them, and tells the log, the archive, the metrics, receivers and ranks."""

import logging
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from trainvitals.protocol.alerting import Silence, check_silences
from trainvitals.protocol.selection import Selection
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.archive.reader import end_losses
from trainvitals_daemon.archive.runs import Assignment
from trainvitals_daemon.detectors import hang, rank_lost
from trainvitals_daemon.detectors.diagnosis import NUMERICAL_KINDS
from trainvitals_daemon.detectors.incidents import Event, Incidents, describe
from trainvitals_daemon.detectors.presence import Presence
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.ingest.recorder import Recorder
from trainvitals_daemon.ingest.steering import Steering
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.sinks.notifier import Notifier
from trainvitals_daemon.sinks.prometheus import RunMetrics

_RECENT_STEPS = 64
_MAX_LINES = 16

_log = logging.getLogger(__name__)


class Alerting(NamedTuple):
    """What all of a daemon's attempts share."""

    settings: Settings
    notifier: Notifier
    # Whether a rank is to repeat each alert on its standard error.
    echoes: bool


class Alarm:
    def __init__(
        self,
        assignment: Assignment,
        job: Selection,
        alerting: Alerting,
        metrics: RunMetrics,
        recorder: Recorder,
        steering: Steering,
    ) -> None:
        """The job's rules and silences add to the daemon's."""
        self._run, self._attempt = assignment.run, assignment.record.attempt
        self._alerting, self._metrics, self._recorder, self._steering = alerting, metrics, recorder, steering
        own = alerting.settings
        self._rules = tuple({rule.name: rule for rule in (*own.rules, *job.rules)}.values())
        self._standing_silences = (*own.silence, *job.silence)
        earlier = end_losses(assignment.folder, self._attempt - 1) if assignment.folder else None
        self._incidents = Incidents(self._rules, self._standing_silences, earlier)
        metrics.kinds = tuple(dict.fromkeys((*metrics.kinds, *(rule.name for rule in self._rules))))
        self._step_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._lines: deque[str] = deque(maxlen=_MAX_LINES)
        self._has_lost_a_rank = False

    def observe(self, merged: MergedStep, is_revision: bool) -> None:
        if not is_revision and merged.row["step_seconds"]:
            self._step_seconds.append(merged.row["step_seconds"])
        self._publish(self._incidents.observe(merged, is_revision))
        for incident in self._incidents.open:
            self._recorder.keep_detail(incident.step, incident.last_step)

    def look(self, ranks: Sequence[Presence], all_here: bool, now: float) -> None:
        if not self._has_lost_a_rank and (lost := rank_lost.find_lost(ranks, now)):
            self._has_lost_a_rank = True
            # A job that hung until its launcher killed it has been paged for.
            if all(incident.kind != hang.KIND for incident in self._incidents.open):
                self._publish(self._incidents.report(rank_lost.KIND, lost))
        if not self._has_lost_a_rank and self._step_seconds and not all(rank.ending for rank in ranks):
            unit, usual = self._alerting.settings.hang_seconds, statistics.median(self._step_seconds)
            finding = hang.find_hang(ranks, all_here, unit, usual)
            is_moving = any(
                rank.ending is None and rank.still_seconds < 1 and not rank.stopped_seconds for rank in ranks
            )
            # It is over when the job moves, not when a rank leaves or wakes to wait again.
            if finding or is_moving:
                self._publish(self._incidents.report(hang.KIND, finding))

    def check(self, silences: tuple[Silence, ...]) -> None:
        try:
            check_silences(silences, self._rules)
        except ValueError as error:
            raise UserError(str(error)) from error

    def silence(self, silences: tuple[Silence, ...], from_step: int) -> None:
        """Adds to the silences given so far, or with none takes back all but those in the settings."""
        before = self._incidents.silences if silences else self._standing_silences
        added = (silence._replace(first_step=silence.first_step or from_step) for silence in silences)
        self._incidents.silences = tuple(dict.fromkeys((*before, *added)))

    def open_rows(self) -> list[Row]:
        return [{"attempt": self._attempt} | incident.row() for incident in self._incidents.open]

    def take_lines(self) -> list[str]:
        lines = list(self._lines)
        self._lines.clear()
        return lines

    def finish(self, is_over: bool) -> None:
        self._publish(self._incidents.finish())
        self._metrics.open_incidents.pop(self._attempt, None)
        if is_over:
            self._alerting.notifier.end_attempt(self._run, self._attempt)

    def _publish(self, events: list[Event]) -> None:
        for event in events:
            row = event.row
            self._recorder.write_alert(row)
            self._alerting.notifier.publish(self._run, self._attempt, event)
            if event.change == "raised":
                self._raise(row)
            elif event.change == "ended":
                _log.info("%s: %s ended at step %d", self._run, row["kind"], row["end_step"])
        if events:
            self._steering.has_news = True
            still_open = [(incident.kind, incident.finding.severity) for incident in self._incidents.open]
            self._metrics.open_incidents[self._attempt] = still_open

    def _raise(self, row: Row) -> None:
        self._metrics.incidents[row["kind"], row["severity"]] += 1
        _log.warning("%s: %s", self._run, describe(row))
        if self._alerting.echoes:
            self._lines.append(describe(row))
        self._recorder.keep_detail(row["step"], row["raised_step"])
        if row["kind"] in NUMERICAL_KINDS:
            self._recorder.keep_steps(self._steering.deepen(self._alerting.settings.incident_signals))
