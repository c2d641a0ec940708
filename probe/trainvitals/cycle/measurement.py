"""What a signal hands over: readings, with the manifest entries that they describe."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from trainvitals.kernels.reading import Reading
from trainvitals.protocol import summary
from trainvitals.protocol.summary import Floats

next_moment = itertools.count().__next__

# One outermost call: the id of the site that was called, and the moment.
Forward: TypeAlias = tuple[int, int]


class Scaled(NamedTuple):
    """A reading that still carries the loss scale, if there is one."""

    reading: Reading
    scale: Reading | None = None

    def factor(self) -> float:
        return 1.0 if self.scale is None else float(1 / np.float64(self.scale.value[0]))

    def values(self) -> Floats:
        return self.reading.value.astype(np.float64) * self.factor()

    def records(self) -> Floats:
        return self.reading.value if self.scale is None else summary.scaled(self.reading.value, self.factor())


class Vectors(NamedTuple):
    """A reading that is cut into a vector per entry: equally, unless there are `lengths`."""

    entries: list[int]
    reading: Reading
    lengths: list[int] | None = None
    # Whether a frame adds up the vectors of one entry, rather than carrying each.
    summed: bool = False
    single: bool = False

    def each(self) -> Iterator[tuple[int, Floats]]:
        if self.lengths is None:
            return zip(self.entries, self.reading.value.reshape(len(self.entries), -1), strict=True)
        return zip(self.entries, np.split(self.reading.value, np.cumsum(self.lengths)[:-1]), strict=True)


_NO_RECORDS = Scaled(Reading(np.empty((0, summary.WIDTH))))


@dataclass(slots=True)
class Measurement:
    """Records, in the order in which their tensors were computed."""

    entries: list[int]
    result: Scaled
    vectors: tuple[Vectors, ...] = ()
    moment: int = field(default_factory=next_moment)
    forward: Forward | None = None

    @classmethod
    def of(cls, vectors: Vectors) -> "Measurement":
        return cls([], _NO_RECORDS, (vectors,) if vectors.entries else ())
