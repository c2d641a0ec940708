"""What a detector is."""

from collections.abc import Sequence
from enum import Enum
from typing import Final, Literal, NamedTuple, Protocol, TypeAlias

from trainvitals_daemon.merge.step import MergedStep

Severity: TypeAlias = Literal["warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("warning", "critical")
# Kinds that lead to spikes and divergence.
EARLY_SIGNS = ("optimizer_reset", "activation_growth", "attention_logit_growth")
_RANKS_NAMED = 8


class Culprit(NamedTuple):
    """Where it began, as far as that is known. All but `words` are columns of `alerts`."""

    name: str | None = None
    rank: int | None = None
    phase: str | None = None
    micro_batch: int | None = None
    cycle: int | None = None
    shares: dict[str, float] | None = None
    sample_ids: list[int | str] | None = None
    # What it adds to the message.
    words: str = ""


class Finding(NamedTuple):
    """`since` is the first abnormal step, for a detector that became sure only later."""

    severity: Severity
    message: str
    culprit: Culprit = Culprit()
    since: int | None = None


class Unseen(Enum):
    """The step lacks what the detector reads, so it says nothing about whether an incident is over."""

    UNSEEN = "unseen"


UNSEEN: Final = Unseen.UNSEEN
Verdict: TypeAlias = Finding | Unseen | None


class Detector(Protocol):
    """Holds only plain data: it is copied, to start afresh after a silence."""

    @property
    def kind(self) -> str: ...

    @property
    def follows(self) -> tuple[str, ...]:
        """The kinds of incident that a finding joins as a symptom, rather than opening its own."""

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        """None if nothing is wrong. A revision has been seen before, and must not be learned from again."""


def critical_if(condition: bool) -> Severity:
    return "critical" if condition else "warning"


def rank_list(ranks: Sequence[int]) -> str:
    if len(ranks) > _RANKS_NAMED:
        return f"ranks {', '.join(map(str, ranks[:_RANKS_NAMED]))} and {len(ranks) - _RANKS_NAMED} more"
    return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}" if ranks[1:] else f"rank {ranks[0]}"
