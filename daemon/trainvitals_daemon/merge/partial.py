"""A partial step: the frames heard so far. Merging two is a union, so order and repeats do not matter."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from trainvitals.protocol.frames import Identity, Place, StepFrame
from trainvitals.protocol.selection import Selection
from trainvitals.protocol.summary import Floats, Indices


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

    @property
    def rank(self) -> int:
        return self.identity.rank


@dataclass(frozen=True)
class PartialStep:
    step: int
    # By process and sequence number.
    frames: dict[tuple[str, int], RankFrame] = field(default_factory=dict)

    @classmethod
    def of(cls, frames: Iterable[RankFrame]) -> "PartialStep":
        keyed = {(item.frame.process, item.frame.sequence): item for item in frames}
        (step,) = {item.frame.step for item in keyed.values()}
        return cls(step, keyed)

    def __or__(self, other: "PartialStep") -> "PartialStep":
        return PartialStep(self.step, self.frames | other.frames)

    def by_rank(self) -> dict[int, list[RankFrame]]:
        """Ranks ascending, and each rank's frames in the order sent."""
        ranks: dict[int, list[RankFrame]] = {}
        for item in sorted(self.frames.values(), key=lambda item: (item.rank, item.frame.sequence)):
            ranks.setdefault(item.rank, []).append(item)
        return ranks

    def size(self) -> int:
        """Roughly the bytes that it holds."""
        return sum(item.frame.size() for item in self.frames.values())
