"""Decides when a step has waited long enough for its ranks, and keeps it for what comes late."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from trainvitals_daemon.merge.partial import PartialStep

# Released steps stay this long for late logs; those that lack a rank stay while memory allows.
_RECENT_STEPS, _FEWEST_RECENT_STEPS = 16, 2
_MAX_RECENT_BYTES = _MAX_KEPT_BYTES = 48 << 20
_MAX_WAITING_BYTES = 128 << 20
_MAX_FRAMES_PER_RANK = 1024


class Shelf(Protocol):
    """Keeps steps that lack a rank outside memory."""

    def put(self, partial: PartialStep) -> None: ...

    def get(self, step: int) -> PartialStep | None: ...

    def discard(self, step: int) -> None: ...


@dataclass(slots=True)
class _Pile:
    """Steps, oldest first, with their sizes."""

    sizes: dict[int, int]
    total: int = 0

    def grow(self, step: int, size: int) -> None:
        self.sizes[step] = self.sizes.get(step, 0) + size
        self.total += size

    def pop(self, step: int) -> int:
        self.total -= (size := self.sizes.pop(step))
        return size


class Lineup:
    def __init__(
        self, expected_ranks: int, wait_seconds: float, now: float, shelf: Shelf | None = None
    ) -> None:
        self._expected_ranks = expected_ranks
        self._wait_seconds = wait_seconds
        self._strangers_until = now + wait_seconds
        self._shelf = shelf
        # By rank: the highest step for which it has nothing more to send but logs.
        self._reached: dict[int, float] = {}
        self._partials: dict[int, PartialStep] = {}
        self._waiting, self._recent, self._kept = _Pile({}), _Pile({}), _Pile({})
        # By waiting step: when its first rank finished it.
        self._since: dict[int, float] = {}
        self._revised: set[int] = set()
        self._forgotten_up_to = -1
        self._has_changed = False

    def join(self, rank: int) -> None:
        if self._reached.get(rank, math.inf) == math.inf:
            self._reached[rank] = -1

    def leave(self, rank: int) -> None:
        self._reached[rank], self._has_changed = math.inf, True

    def add(self, addition: PartialStep) -> bool:
        """False if its step has been forgotten, or never ends."""
        step, self._has_changed = addition.step, True
        for item in addition.frames.values():
            reached = step if item.frame.final else step - 1
            self._reached[item.rank] = max(self._reached.get(item.rank, -1), reached)
        if step not in self._partials and not self._open(step):
            return False
        before = self._partials[step]
        if len(before.frames) >= _MAX_FRAMES_PER_RANK * len(self._reached):
            return False
        self._partials[step] = before | addition
        if self._partials[step] is not before:
            if step in self._kept.sizes:
                self._recent.grow(step, self._kept.pop(step))
            is_waiting = step in self._waiting.sizes
            (self._waiting if is_waiting else self._recent).grow(step, addition.size())
            self._revised.update([step] * (not is_waiting))
        return True

    def finished(self, step: int) -> set[int]:
        return {rank for rank, reached in self._reached.items() if reached >= step}

    def is_waiting(self) -> bool:
        return bool(self._waiting.sizes or self._revised)

    def holds(self, step: int) -> bool:
        """Whether the step may yet be merged again from frames that only memory has."""
        return step in self._partials

    def release(self, now: float, force: bool = False) -> Iterator[tuple[PartialStep, bool]]:
        """Each step that is due, in order, and whether it was released before."""
        for step in sorted(self._revised):
            self._revised.remove(step)
            yield self._partials[step], True
        first = next(iter(self._since.values()), now)
        if self._waiting.sizes and (self._has_changed or force or now - first >= self._wait_seconds):
            self._has_changed = now < self._strangers_until
            yield from self._release_waiting(now, force)
        self._retire(_RECENT_STEPS)

    def close(self) -> None:
        """For an attempt that is over, but for nodes that may yet come back."""
        self._retire(0)

    def _open(self, step: int) -> bool:
        if shelved := self._shelf and self._shelf.get(step):
            self._partials[step] = shelved
            self._recent.grow(step, shelved.size())
            self._revised.add(step)
        elif step > self._forgotten_up_to:
            self._partials[step] = PartialStep(step)
            self._waiting.grow(step, 0)
        return step in self._partials

    def _release_waiting(self, now: float, force: bool) -> Iterator[tuple[PartialStep, bool]]:
        furthest = max(self._reached.values())
        expects_strangers = len(self._reached) < self._expected_ranks and now < self._strangers_until
        everyone = -1 if expects_strangers else min(self._reached.values())
        blocked = False
        for step in sorted(self._waiting.sizes):
            if step <= furthest:
                self._since.setdefault(step, now)
            overdue = now - self._since.get(step, math.inf) >= self._wait_seconds
            is_due = force or step <= everyone or overdue or self._waiting.total > _MAX_WAITING_BYTES
            if not (blocked := blocked or not is_due):
                self._since.pop(step, None)
                self._recent.grow(step, self._waiting.pop(step))
                yield self._partials[step], False
                self._retire(_RECENT_STEPS)

    def _retire(self, most: int) -> None:
        recent = self._recent
        while len(recent.sizes) > (
            most if recent.total <= _MAX_RECENT_BYTES else min(most, _FEWEST_RECENT_STEPS)
        ):
            step = next(iter(recent.sizes))
            size = recent.pop(step)
            if self._shelf is not None:
                is_whole = len(self._partials[step].ranks()) >= self._expected_ranks
                self._shelf.discard(step) if is_whole else self._shelf.put(self._partials[step])
            if self._shelf is None and self._may_grow(step):
                self._kept.grow(step, size)
            else:
                self._forget(step)
        while self._kept.total > _MAX_KEPT_BYTES:
            self._kept.pop(oldest := next(iter(self._kept.sizes)))
            self._forget(oldest)

    def _may_grow(self, step: int) -> bool:
        heard = self._partials[step].ranks()
        if len(heard) >= max(self._expected_ranks, len(self._reached)):
            return False
        lagging = any(reached < math.inf for rank, reached in self._reached.items() if rank not in heard)
        return lagging or len(self._reached) < self._expected_ranks

    def _forget(self, step: int) -> None:
        del self._partials[step]
        self._forgotten_up_to = max(self._forgotten_up_to, step)
