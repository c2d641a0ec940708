"""What a rank has gathered since its last frame, and how that becomes a frame."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trainvitals.devices import Marker
from trainvitals.kernels.reading import Reading
from trainvitals.protocol import frames, summary
from trainvitals.protocol.summary import Floats

next_moment = itertools.count().__next__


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


@dataclass(slots=True)
class Measurement:
    """Records, in the order in which their tensors were computed."""

    entries: list[int]
    result: Scaled
    moment: int = field(default_factory=next_moment)


class ClipCall(NamedTuple):
    threshold: float
    norm: Reading | None
    shard: int = 0
    shards: int = 1


class Term(NamedTuple):
    entry: int
    term: int
    terms: int
    result: Scaled


class LateRead(NamedTuple):
    entries: list[int]
    witnesses: list[tuple[int, Scaled, Scaled]]
    reduced_by_hand: bool
    assembled_by_hand: bool


@dataclass
class Draft:
    # Set once the step that this belongs to is known.
    step: int | None = None
    final: bool = False
    lead: int | None = None
    ended_at: float | None = None
    span: tuple[Marker, Marker] | None = None
    measurements: list[Measurement] = field(default_factory=list)
    signals: set[str] = field(default_factory=set)
    losses: list[Scaled] = field(default_factory=list)
    loss_is_readable: bool = True
    # By the module that was fed, with the moment at which it first was.
    tokens: dict[int, tuple[int, int]] = field(default_factory=dict)
    overflows: list[Reading] = field(default_factory=list)
    rates: list[tuple[int, int, Reading | None]] = field(default_factory=list)
    clips: list[ClipCall] = field(default_factory=list)
    logged: list[tuple[str, Reading, bool]] = field(default_factory=list)
    sample_ids: list[Reading] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    late_reads: list[LateRead] = field(default_factory=list)

    def is_empty(self) -> bool:
        return not (self.span or self.pending())

    def pending(self) -> int:
        return len(self.logged) + len(self.sample_ids) + len(self.measurements) + len(self.losses)

    def timed(self) -> bool:
        return self.span is None or all(marker.reached() for marker in self.span)

    @property
    def readings(self) -> Iterator[Reading]:
        scaled = [*self.losses, *(item.result for item in self.measurements), *(t.result for t in self.terms)]
        scaled += [side for read in self.late_reads for _, *sides in read.witnesses for side in sides]
        plain = [*self.overflows, *self.sample_ids, *(clip.norm for clip in self.clips)]
        plain += [*(rate for _, _, rate in self.rates), *(value for _, value, _ in self.logged)]
        return filter(None, itertools.chain(plain, *scaled))

    @np.errstate(all="ignore")
    def frame(self, process: str, sequence: int) -> frames.StepFrame:
        """Only once every reading has its value."""
        assert self.step is not None
        frame = frames.StepFrame(process, sequence, self.step, self.ended_at or time.time(), self.final)
        frame.signals, frame.lead = sorted(self.signals), self.lead
        if self.measurements:
            self._pack_records(frame)
        if self.losses and self.loss_is_readable:
            frame.loss = sum(float(loss.values()[0]) for loss in self.losses)
        if self.tokens:
            frame.tokens = float(min(self.tokens.values())[1])
        if self.span:
            frame.seconds = self.span[1].seconds_since(self.span[0])
            frame.skipped = any(flag.value.any() for flag in self.overflows)
        frame.rates = [
            frames.Rate(group, size, None if rate is None else float(rate.value[0]))
            for group, size, rate in self.rates
        ]
        frame.clips = [
            frames.Clip(threshold, None if norm is None else float(norm.value[0]), shard, shards)
            for threshold, norm, shard, shards in self.clips
        ]
        frame.logged = self._logged_totals()
        frame.sample_ids = [item for ids in self.sample_ids for item in ids.value.tolist()]
        frame.summands = [frames.Summand(*term[:3], _packed(term.result)) for term in self.terms]
        for entries, witnesses, *by_hand in self.late_reads:
            packed = [frames.Witness(entry, _packed(old), _packed(new)) for entry, old, new in witnesses]
            frame.late_reads.append(frames.LateRead(frames.pack_entry_ids(entries), packed, *by_hand))
        return frame

    def _pack_records(self, frame: frames.StepFrame) -> None:
        ordered = sorted(self.measurements, key=lambda item: item.moment)
        ids = np.fromiter(itertools.chain.from_iterable(item.entries for item in ordered), np.int64)
        records = np.concatenate([item.result.records() for item in ordered])
        nonfinite = records[:, summary.NONFINITE] > 0
        if nonfinite.any():
            frame.first_nonfinite = int(ids[nonfinite.argmax()])
        if np.bincount(ids).max(initial=0) > 1:
            ids, records = summary.merge_by_key(ids, records)
        frame.entries, frame.records = frames.pack_entry_ids(ids), frames.pack_floats(records)

    def _logged_totals(self) -> dict[str, frames.Logged]:
        totals: dict[str, tuple[Floats, int, bool]] = {}
        for name, reading, is_scalar in self.logged:
            total, calls, _ = totals.get(name, (np.zeros(len(reading.value)), 0, is_scalar))
            # Vectors of different lengths have no mean; the latest length wins.
            if len(total) != len(reading.value):
                total, calls = np.zeros(len(reading.value)), 0
            totals[name] = (total + reading.value, calls + 1, is_scalar)
        return {
            name: frames.Logged(float(total[0]) if is_scalar else total.tolist(), calls)
            for name, (total, calls, is_scalar) in totals.items()
        }


def _packed(scaled: Scaled) -> bytes:
    return frames.pack_floats(scaled.values())
