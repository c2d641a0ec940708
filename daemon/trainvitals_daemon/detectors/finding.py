"""What a detector is."""

from typing import Literal, NamedTuple, Protocol, TypeAlias

from trainvitals_daemon.merge.step import MergedStep

Severity: TypeAlias = Literal["warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("warning", "critical")


class Finding(NamedTuple):
    severity: Severity
    message: str
    name: str | None = None
    rank: int | None = None
    phase: str | None = None


class Detector(Protocol):
    kind: str

    def judge(self, merged: MergedStep, is_revision: bool) -> Finding | None:
        """A revision has been seen before, so it must not be learned from again."""
