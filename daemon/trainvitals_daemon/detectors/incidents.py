"""Groups detectors' findings into incidents that open, escalate and end."""

from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trainvitals_daemon.detectors.finding import Detector, Finding
from trainvitals_daemon.detectors.grad_spike import GradSpike
from trainvitals_daemon.detectors.nonfinite import Nonfinite
from trainvitals_daemon.detectors.skipped_steps import SkippedSteps
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.step import MergedStep

DETECTORS: tuple[type[Detector], ...] = (GradSpike, Nonfinite, SkippedSteps)
# Findings this close together are one incident.
QUIET_STEPS = 10


@dataclass
class Incident:
    kind: str
    step: int
    raised_step: int
    last_step: int
    finding: Finding
    ended: bool = False
    revision: int = -1

    def row(self) -> Row:
        severity, message, name, rank, phase = self.finding
        return {
            "step": self.step,
            "kind": self.kind,
            "severity": severity,
            "raised_step": self.raised_step,
            "end_step": self.last_step if self.ended else None,
            "rank": rank,
            "name": name,
            "phase": phase,
            "message": message,
            "revision": self.revision,
        }


class Event(NamedTuple):
    """`raised` pages; `explained` only adds what late data showed."""

    change: Literal["raised", "explained", "ended"]
    row: Row


class Incidents:
    def __init__(self) -> None:
        self._detectors = [detector() for detector in DETECTORS]
        self._known: deque[Incident] = deque(maxlen=256)
        self._latest_step = -1

    @property
    def open(self) -> list[Incident]:
        return [incident for incident in self._known if not incident.ended]

    def observe(self, merged: MergedStep, is_revision: bool = False) -> list[Event]:
        self._latest_step = max(self._latest_step, merged.step)
        events = []
        for detector in self._detectors:
            finding = detector.judge(merged, is_revision)
            if finding is not None and (event := self._record(detector.kind, merged.step, finding)):
                events.append(event)
        return events + self._end(quiet_steps=QUIET_STEPS)

    def finish(self) -> list[Event]:
        """An incident that lasted to the job's final step stays open."""
        return self._end(quiet_steps=1)

    def _record(self, kind: str, step: int, finding: Finding) -> Event | None:
        for incident in reversed(self._known):
            if (
                incident.kind == kind
                and incident.step - QUIET_STEPS <= step <= incident.last_step + QUIET_STEPS
            ):
                break
        else:
            self._known.append(Incident(kind, step, step, step, finding))
            return _event("raised", self._known[-1])
        incident.last_step = max(incident.last_step, step)
        if (incident.finding.severity, finding.severity) == ("warning", "critical"):
            incident.finding, incident.raised_step = finding, step
            return _event("raised", incident)
        finding = finding._replace(severity=incident.finding.severity)
        if step == incident.raised_step and finding[2:] != incident.finding[2:]:
            incident.finding = finding
            return _event("explained", incident)
        return None

    def _end(self, quiet_steps: int) -> list[Event]:
        quiet = [incident for incident in self.open if self._latest_step - incident.last_step >= quiet_steps]
        for incident in quiet:
            incident.ended = True
        return [_event("ended", incident) for incident in quiet]


def _event(change: Literal["raised", "explained", "ended"], incident: Incident) -> Event:
    incident.revision += 1
    return Event(change, incident.row())


def describe(row: Row) -> str:
    return f"{row['severity'].upper()} {row['kind']} at step {row['step']}: {row['message']}"
