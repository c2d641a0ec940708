"""A job has stopped making progress. It goes by the clock and the ranks' rings, since no step arrives."""

from collections.abc import Sequence

from trainvitals_daemon.detectors.finding import Culprit, Finding, rank_list
from trainvitals_daemon.detectors.presence import Presence

KIND = "hang"
# In units of the setting hang_seconds. A signal that stops a process leaves no doubt.
_STOPPED = 0.25
# It may be tuning kernels, or spinning in a collective.
_BUSY = 15
# It may be writing a checkpoint.
_IN_THE_SCRIPT, _BUSY_IN_THE_SCRIPT = 15, 90
_COMPILING = 180
# Times the usual step.
_STEPS = 10


def find_hang(ranks: Sequence[Presence], all_here: bool, unit: float, step_seconds: float) -> Finding | None:
    live = [rank for rank in ranks if rank.ending is None and rank.activity is not None]
    stopped = [rank for rank in live if rank.stopped_seconds]
    # Ctrl-Z and a scheduler's suspension stop them all.
    if len(stopped) == len(live):
        return None
    if culprits := [rank for rank in stopped if rank.stopped_seconds >= _STOPPED * unit]:
        return _finding(culprits, "has been stopped by a signal", live)
    if (still := min(rank.still_seconds for rank in live)) < max(unit, _STEPS * step_seconds):
        return None
    working = [rank for rank in live if rank.activity and not rank.activity.waiting]
    least = min(map(Presence.progress, working), default=None)
    behind = [rank for rank in working if rank.progress() == least]
    cut_off = [rank.rank for rank in ranks if rank.is_cut_off]
    is_awaited = len(behind) < len(live)
    if not working:
        # A rank that this daemon never sees may be at any of the things below.
        patience: float = _BUSY if all_here or cut_off else _COMPILING
    else:
        patience = max(_patience(rank, is_awaited) for rank in behind)
    if still < patience * unit:
        return None
    if working:
        return _finding(behind, f"has made no progress for {still:.0f} s", live)
    gone = [rank.rank for rank in ranks if rank.ending is not None]
    cause = f", and {rank_list(gone)} exited" if gone else "" if all_here else " on another node"
    cause = f", and nothing is heard of {rank_list(cut_off)}" if cut_off else cause
    message = f"every rank has been waiting{live[0].whereabouts()} for {still:.0f} s, for another{cause}"
    return Finding(
        "critical", message, Culprit(rank=gone[0] if len(gone) == 1 else None), live[0].next_step()
    )


def _patience(rank: Presence, is_awaited: bool) -> float:
    assert rank.activity is not None
    if rank.activity.compiling:
        return _COMPILING
    if not rank.activity.outside:
        return 1 if rank.is_busy is False else _BUSY
    if not is_awaited:
        # A script may do anything once it has trained.
        return float("inf")
    return _IN_THE_SCRIPT if rank.is_busy is False else _BUSY_IN_THE_SCRIPT


def _finding(culprits: list[Presence], what: str, live: list[Presence]) -> Finding:
    first, numbers = culprits[0], [rank.rank for rank in culprits]
    message = (
        f"{rank_list(numbers)} {what.replace('has', 'have') if numbers[1:] else what}{first.whereabouts()}"
    )
    named = set(numbers)
    if waiting := [it.rank for it in live if it.rank not in named and it.activity and it.activity.waiting]:
        message += f"; {rank_list(waiting)} {'are' if waiting[1:] else 'is'} waiting"
    culprit = Culprit(rank=None if numbers[1:] else first.rank, phase=first.phase())
    return Finding("critical", message, culprit, first.next_step())
