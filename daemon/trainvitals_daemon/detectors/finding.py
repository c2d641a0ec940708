"""What a detector is."""

from enum import Enum
from typing import Final, Literal, NamedTuple, Protocol, TypeAlias

from trainvitals_daemon.merge.step import MergedStep

Severity: TypeAlias = Literal["warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("warning", "critical")


class Finding(NamedTuple):
    """`since` is the first abnormal step, for a detector that became sure only later."""

    severity: Severity
    message: str
    name: str | None = None
    rank: int | None = None
    phase: str | None = None
    since: int | None = None


class Unseen(Enum):
    """The step lacks what the detector reads, so it says nothing about whether an incident is over."""

    UNSEEN = "unseen"


UNSEEN: Final = Unseen.UNSEEN
Verdict: TypeAlias = Finding | Unseen | None


class Detector(Protocol):
    """Holds only plain data: it is copied, to start afresh after a silence."""

    kind: str

    @property
    def follows(self) -> tuple[str, ...]:
        """The kinds of incident that a finding joins as a symptom, rather than opening its own."""

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        """None if nothing is wrong. A revision has been seen before, and must not be learned from again."""


def critical_if(condition: bool) -> Severity:
    return "critical" if condition else "warning"
