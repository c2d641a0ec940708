"""A rank has died. Its peers soon follow, so only the first to go is judged."""

import signal
from collections.abc import Sequence

from trainvitals_daemon.detectors.finding import Culprit, Finding, rank_list
from trainvitals_daemon.detectors.presence import Ending, Presence

KIND = "rank_lost"
_ASKED_TO_STOP = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP)
# Time for the others to show whether they go the same way.
_GRACE_SECONDS = 2.0
_GRACE_WHEN_ASKED_SECONDS = 10.0
_TOGETHER_SECONDS = 0.02


def find_lost(ranks: Sequence[Presence], all_here: bool, now: float) -> Finding | None:
    ended = sorted(((rank.ending, rank) for rank in ranks if rank.ending), key=lambda pair: pair[0].at)
    if not ended:
        return None
    ending, first = ended[0]
    are_all_gone = len(ended) == len(ranks)
    was_asked = ending.code in _ASKED_TO_STOP
    if _is_own_wish(ending):
        return _left_early(ended) if are_all_gone or now - ended[-1][0].at >= _GRACE_SECONDS else None
    if not are_all_gone and now - ending.at < (_GRACE_WHEN_ASKED_SECONDS if was_asked else _GRACE_SECONDS):
        return None
    if was_asked and are_all_gone and not any(other.error for other, _ in ended):
        return None
    if ending.error and first.activity and first.activity.waiting and not all_here:
        cut_off = [rank.rank for rank in ranks if rank.is_cut_off]
        other = (
            f"; nothing is heard of {rank_list(cut_off)}"
            if cut_off
            else " for a rank that may be on another node"
        )
        message = f"rank {first.rank} {_cause(ending)}{first.whereabouts()}, while waiting{other}"
        return Finding("critical", message, since=first.next_step() or None)
    alike = [
        rank.rank
        for other, rank in ended
        if (other.error, other.code) == (ending.error, ending.code) and _is_together(ended[0], (other, rank))
    ]
    message = f"{rank_list(sorted(alike))} {_cause(ending)}{first.whereabouts()}"
    culprit = Culprit(rank=None if alike[1:] else first.rank, phase=first.phase())
    return Finding("critical", message, culprit, first.next_step() or None)


def _left_early(ended: list[tuple[Ending, Presence]]) -> Finding | None:
    """When a job ends, a launcher kills whoever is slow to leave. So only those that trained on count."""
    first = ended[0][1]
    # One that left a wait was itself let down.
    if first.activity is None or first.activity.waiting or any(ending.interrupted for ending, _ in ended):
        return None
    if not (stranded := [rank.rank for ending, rank in ended if _is_stranded(ending, rank, first)]):
        return None
    left = [it.rank for ending, it in ended if _is_own_wish(ending) and it.progress() == first.progress()]
    message = (
        f"{rank_list(sorted(left))} exited{first.whereabouts()}, while {rank_list(sorted(stranded))} went on"
    )
    culprit = Culprit(rank=None if left[1:] else first.rank, phase=first.phase())
    return Finding("critical", message, culprit, first.next_step())


def _is_stranded(ending: Ending, rank: Presence, first: Presence) -> bool:
    waits = rank.activity is not None and rank.activity.waiting
    # Phases repeat from one micro-batch to the next.
    is_level = waits and rank.progress() == first.progress() and rank.phase() != "data"
    went_on = (is_level or rank.progress() > first.progress()) and rank.next_step() <= first.next_step() + 1
    return went_on and (ending.code == -signal.SIGTERM or (bool(ending.error) and waits))


def _is_own_wish(ending: Ending) -> bool:
    return not _is_fault(ending) and ending.code not in _ASKED_TO_STOP


def _is_fault(ending: Ending) -> bool:
    return bool(ending.error) if ending.said_farewell else ending.code not in (0, *_ASKED_TO_STOP)


def _is_together(first: tuple[Ending, Presence], other: tuple[Ending, Presence]) -> bool:
    """Ranks that raise at one place are all at fault, unless the others were waiting there for the first."""
    if first[0].error and first[1].activity and other[1].activity:
        return other[1].activity[:4] == first[1].activity[:4]
    return other[0].at - first[0].at <= _TOGETHER_SECONDS


def _cause(ending: Ending) -> str:
    if ending.error:
        return f"failed with {ending.error}"
    if ending.code is None:
        return "vanished"
    if ending.code > 0:
        return f"exited with status {ending.code}"
    return f"died of signal {-ending.code} ({signal.strsignal(-ending.code)})"
