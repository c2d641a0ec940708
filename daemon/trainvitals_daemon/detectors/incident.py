"""One incident: its cause, its symptoms, and its row of `alerts`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from trainvitals_daemon.detectors.finding import Finding
from trainvitals_daemon.merge.scalars import Row

Change: TypeAlias = Literal["raised", "explained", "ended"]
_TELLING_STEPS = 32


class Event(NamedTuple):
    """`raised` pages, once for each severity; `explained` only adds a symptom or what late data showed."""

    change: Change
    row: Row


@dataclass(kw_only=True)
class Incident:
    kind: str
    step: int
    raised_step: int
    last_healthy_step: int | None
    finding: Finding
    # The step that `finding` is about, and what a symptom that escalated it added.
    finding_step: int
    sequel: str = ""
    # The latest abnormal step of its own kind and of each symptom.
    last_steps: dict[str, int]
    # Late data about these steps and those between belongs to it.
    earliest_step: int
    closed_step: int | None = None
    revision: int = -1

    @property
    def last_step(self) -> int:
        return max(self.last_steps.values())

    @property
    def ended(self) -> bool:
        return self.closed_step is not None

    def covers(self, step: int) -> bool:
        return self.earliest_step <= step and (self.closed_step is None or step <= self.closed_step)

    def absorb(self, kind: str, step: int, finding: Finding) -> Change | None:
        change: Change | None = None if kind in self.last_steps else "explained"
        self.last_steps[kind] = max(step, self.last_steps.get(kind, step))
        if (self.finding.severity, finding.severity) == ("warning", "critical"):
            self.raised_step = max(step, self.raised_step)
            if kind == self.kind:
                # It began where it was first seen, unless only now a rank stands out.
                known = self.finding.culprit
                keeps = known.words and (known.rank is not None or finding.culprit.rank is None)
                self.finding, self.finding_step = finding._replace(culprit=known) if keeps else finding, step
            else:
                self.finding = self.finding._replace(severity="critical")
                self.sequel = f"; at step {step}, {finding.message}"
            return "explained" if self.ended else "raised"
        known, now = self.finding.culprit, finding.culprit
        if (kind, step) == (self.kind, self.finding_step) and now[:3] != known[:3]:
            self.finding = finding._replace(severity=self.finding.severity)
            return "explained"
        # The signals that an incident turns on may show the rank only on its later steps.
        if (
            kind == self.kind
            and known.rank is None is not now.rank
            and now.words
            and step <= self.step + _TELLING_STEPS
        ):
            self.finding = self.finding._replace(culprit=now)
            return "explained"
        return change

    def publish(self, change: Change) -> Event:
        self.revision += 1
        return Event(change, self.row())

    def row(self) -> Row:
        culprit = self.finding.culprit._asdict()
        words = culprit.pop("words")
        is_later = self.finding_step > self.step
        return {
            "step": self.step,
            "kind": self.kind,
            "severity": self.finding.severity,
            "raised_step": self.raised_step,
            "end_step": self.last_step if self.ended else None,
            "last_healthy_step": self.last_healthy_step,
            **culprit,
            "symptoms": [kind for kind in self.last_steps if kind != self.kind],
            "message": f"at step {self.finding_step}, " * is_later
            + self.finding.message
            + words
            + self.sequel,
            "revision": self.revision,
        }
