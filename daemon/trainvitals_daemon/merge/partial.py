"""A partial step: the frames heard so far. Merging two is a union, so order and repeats do not matter."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from trainvitals.protocol import frames, summary
from trainvitals.protocol.frames import Identity, Place, StepFrame
from trainvitals.protocol.selection import Selection
from trainvitals.protocol.summary import Floats, Indices

# Process and sequence number, and whether it is the carrier that goes with that frame.
FrameKey: TypeAlias = tuple[str, int, bool]


@dataclass(frozen=True, slots=True)
class RankFrame:
    """A frame with what is needed to understand it."""

    frame: StepFrame
    identity: Identity
    place: Place
    # By entry id: the row that TensorIndex.register gave.
    manifest: Indices
    selection: Selection = field(default_factory=Selection)
    # Its vectors, once they have been worked on.
    digested: list[Floats] = field(default_factory=list, compare=False)
    # From another daemon: the frames whose tensors were merged into one carrier. They stand or fall together.
    batch: frozenset[tuple[str, int]] | None = None
    is_carrier: bool = False

    @property
    def rank(self) -> int:
        return self.identity.rank

    @property
    def key(self) -> FrameKey:
        return self.frame.process, self.frame.sequence, self.is_carrier

    def records(self) -> Floats:
        return frames.floats(self.frame.records).reshape(-1, summary.WIDTH)

    def identities(self) -> Indices:
        """The manifest's row for each record."""
        return self.manifest.take(frames.entry_ids(self.frame.entries), axis=0)


def entries_used(frame: StepFrame) -> Indices:
    """Every id in it, with repeats."""
    loose = [it.entry for it in frame.summands] + [it.entry for it in frame.vectors]
    loose += (witness.entry for read in frame.late_reads for witness in read.witnesses)
    packed = b"".join((frame.entries, frame.fingerprinted, *(read.entries for read in frame.late_reads)))
    return np.concatenate([frames.entry_ids(packed), np.array(loose, np.int64)])


def entries_needed(frame: StepFrame) -> int:
    """How long a manifest must be to explain this frame."""
    return 1 + int(entries_used(frame).max(initial=-1))


@dataclass(frozen=True)
class PartialStep:
    step: int
    frames: dict[FrameKey, RankFrame] = field(default_factory=dict)

    @classmethod
    def of(cls, items: Iterable[RankFrame]) -> "PartialStep":
        keyed = {item.key: item for item in items}
        (step,) = {item.frame.step for item in keyed.values()}
        return cls(step, keyed)

    def __or__(self, other: "PartialStep") -> "PartialStep":
        """Itself, if the other has nothing new. Of two batches that share a frame, only one can stand."""
        own, new = self.frames, other.frames
        if shared := [key for key in new if key in own]:
            old, offered = (frozenset().union(*(it[key].batch or () for key in shared)) for it in (own, new))
            if old < offered:
                own = {key: item for key, item in own.items() if key[:2] not in offered}
            else:
                new = {key: item for key, item in new.items() if key not in own and key[:2] not in offered}
        return PartialStep(self.step, own | new) if new else self

    def by_rank(self) -> dict[int, list[RankFrame]]:
        """Ranks ascending, and each rank's frames in the order sent."""
        ranks: dict[int, list[RankFrame]] = {}
        for item in sorted(self.frames.values(), key=lambda item: (item.identity.rank, item.frame.sequence)):
            ranks.setdefault(item.identity.rank, []).append(item)
        return ranks

    def ranks(self) -> set[int]:
        return {item.identity.rank for item in self.frames.values()}

    def size(self) -> int:
        """Roughly the bytes that it holds."""
        return sum(item.frame.size() for item in self.frames.values())
