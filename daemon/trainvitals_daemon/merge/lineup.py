"""Decides when a step has waited long enough for its ranks, and keeps it for what comes late."""

import math
from collections import deque
from collections.abc import Iterator

from trainvitals_daemon.merge.partial import PartialStep, RankFrame

# Released steps stay this long for late logs; those that lack a rank stay while memory allows.
_RECENT_STEPS = 16
_MAX_FRAMES_PER_RANK = 1024
_MAX_KEPT_BYTES = 64 << 20
_MAX_WAITING_BYTES = 256 << 20


class Lineup:
    def __init__(self, local_ranks: int, wait_seconds: float, now: float) -> None:
        self._local_ranks = local_ranks
        self._wait_seconds = wait_seconds
        self._strangers_until = now + wait_seconds
        # By rank: the highest step for which it has nothing more to send but logs.
        self._reached: dict[int, float] = {}
        self._partials: dict[int, PartialStep] = {}
        # By step: when its first rank finished it.
        self._waiting: dict[int, float | None] = {}
        self._waiting_bytes = 0
        self._revised: set[int] = set()
        self._recent: deque[int] = deque()
        self._kept: dict[int, int] = {}
        self._kept_bytes = 0
        self._forgotten_up_to = -1

    def join(self, rank: int) -> None:
        if self._reached.get(rank, math.inf) == math.inf:
            self._reached[rank] = -1

    def leave(self, rank: int) -> None:
        self._reached[rank] = math.inf

    def add(self, item: RankFrame) -> bool:
        """False if its step has been forgotten, or never ends."""
        step = item.frame.step
        self._reached[item.rank] = max(self._reached[item.rank], step if item.frame.final else step - 1)
        addition = PartialStep.of([item])
        if step not in self._partials:
            if step <= self._forgotten_up_to:
                return False
            self._partials[step], self._waiting[step] = PartialStep(step), None
        if len(self._partials[step].frames) >= _MAX_FRAMES_PER_RANK * len(self._reached):
            return False
        self._partials[step] |= addition
        if step in self._waiting:
            self._waiting_bytes += addition.size()
        else:
            self._revised.add(step)
        return True

    def finished(self, step: int) -> set[int]:
        return {rank for rank, reached in self._reached.items() if reached >= step}

    def is_waiting(self, step: int | None = None) -> bool:
        """For that step, or for any."""
        return (
            bool(self._waiting or self._revised)
            if step is None
            else step in self._waiting or step in self._revised
        )

    def release(self, now: float, force: bool = False) -> Iterator[tuple[PartialStep, bool]]:
        """Each step that is due, in order, and whether it was released before."""
        for step in sorted(self._revised):
            self._revised.remove(step)
            yield self._partials[step], True
        if not self._waiting:
            return
        furthest = max(self._reached.values())
        expects_strangers = len(self._reached) < self._local_ranks and now < self._strangers_until
        everyone = -1 if expects_strangers else min(self._reached.values())
        blocked = False
        for step in sorted(self._waiting):
            since = self._waiting[step]
            if since is None and step <= furthest:
                since = self._waiting[step] = now
            overdue = since is not None and now - since >= self._wait_seconds
            blocked = blocked or not (
                force or step <= everyone or overdue or self._waiting_bytes > _MAX_WAITING_BYTES
            )
            if not blocked:
                del self._waiting[step]
                self._waiting_bytes -= self._partials[step].size()
                yield self._partials[step], False
                self._retire(step)

    def _retire(self, newest: int) -> None:
        self._recent.append(newest)
        if len(self._recent) <= _RECENT_STEPS:
            return
        step = self._recent.popleft()
        partial = self._partials[step]
        if len(partial.by_rank()) >= max(self._local_ranks, len(self._reached)):
            self._forget(step)
            return
        self._kept[step] = partial.size()
        self._kept_bytes += self._kept[step]
        while self._kept_bytes > _MAX_KEPT_BYTES:
            oldest = next(iter(self._kept))
            self._kept_bytes -= self._kept.pop(oldest)
            self._forget(oldest)

    def _forget(self, step: int) -> None:
        del self._partials[step]
        self._forgotten_up_to = max(self._forgotten_up_to, step)
