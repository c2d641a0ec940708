"""What a rank has gathered since its last frame, and how that becomes a frame."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trainvitals import notices
from trainvitals.cycle.measurement import Forward, Measurement, Scaled
from trainvitals.devices import Marker
from trainvitals.kernels.reading import Reading
from trainvitals.protocol import frames, summary, totals
from trainvitals.protocol.proofs import Proof, Testimony
from trainvitals.protocol.summary import Floats
from trainvitals.signals.timing import Lap

# Vectors and proofs beyond this go in frames of their own, so that every frame fits the ring.
_BATCH_BYTES = 256 << 10
_Bulky = TypeVar("_Bulky", frames.Vector, Proof)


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


# What forwards, backwards and the script's logging add to a draft, one after the other.
_GROWING = ("measurements", "losses", "forwards", "logged", "sample_ids", "batches")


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
    # Those that a backward has reached, each with the tokens that it was fed.
    forwards: dict[Forward, int | None] = field(default_factory=dict)
    overflows: list[Reading] = field(default_factory=list)
    rates: list[tuple[int, int, Reading | None]] = field(default_factory=list)
    clips: list[ClipCall] = field(default_factory=list)
    grad_divisor: float | None = None
    logged: list[tuple[str, Reading, bool]] = field(default_factory=list)
    sample_ids: list[Reading] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    late_reads: list[LateRead] = field(default_factory=list)
    testimony: Testimony = field(default_factory=Testimony)
    laps: list[Lap] = field(default_factory=list)
    peak_memory: int | None = None
    fresh_state_at: int | None = None
    # A hash of each forward's inputs; and entries of weights, with their checksums.
    batches: list[Reading] = field(default_factory=list)
    fingerprints: list[tuple[list[int], Reading]] = field(default_factory=list)

    def is_empty(self) -> bool:
        return not (self.span or self.pending() or self.testimony.proofs)

    def pending(self) -> int:
        return len(self.logged) + len(self.sample_ids) + len(self.measurements) + len(self.losses)

    def lengths(self) -> list[int]:
        return [len(getattr(self, name)) for name in _GROWING]

    def forget(self, starts: list[int], ends: list[int]) -> None:
        """Whatever was added between two calls of `lengths`."""
        for name, start, end in zip(_GROWING, starts, ends, strict=True):
            items = getattr(self, name)
            for key in list(items)[start:end] if isinstance(items, dict) else [slice(start, end)]:
                del items[key]

    def micro_batch_numbers(self) -> dict[Forward | None, int]:
        """Each model's forwards are numbered in the order in which they ran."""
        counters: dict[int, Iterator[int]] = defaultdict(itertools.count)
        return {forward: next(counters[forward[0]]) for forward in sorted(self.forwards)}

    def timed(self) -> bool:
        in_laps = (marker for lap in self.laps for marker, _ in lap.marks)
        return all(marker.reached() for marker in itertools.chain(reversed(self.span or ()), in_laps))

    @property
    def readings(self) -> Iterator[Reading]:
        scaled = [*self.losses, *(item.result for item in self.measurements), *(t.result for t in self.terms)]
        scaled += [side for read in self.late_reads for _, *sides in read.witnesses for side in sides]
        plain = [*self.overflows, *self.sample_ids, *(clip.norm for clip in self.clips)]
        plain += [*(rate for _, _, rate in self.rates), *(value for _, value, _ in self.logged)]
        plain += [vectors.reading for item in self.measurements for vectors in item.vectors]
        plain += [*self.batches, *(sums for _, sums in self.fingerprints)]
        return filter(None, itertools.chain(plain, *scaled))

    @np.errstate(all="ignore")
    def as_frames(self, process: str, next_sequence: Callable[[], int]) -> list[frames.StepFrame]:
        """Only once every reading has its value. The last one has all that is not bulky."""
        assert self.step is not None
        moment = self.ended_at or time.time()
        loads: list[dict[str, Any]] = [{"testimony": part} for part in self._testimonies()]
        loads += ({"vectors": vectors} for vectors in self._vector_batches())
        result = [frames.StepFrame(process, next_sequence(), self.step, moment, **load) for load in loads]
        self._fill(result[-1])
        self._add_own_facts(result[-1])
        return result

    def _testimonies(self) -> list[Testimony]:
        whole = self.testimony
        parts = [Testimony(proofs) for proofs in _batches(whole.proofs) if proofs]
        return parts + [Testimony([], whole.fed, whole.audited)] * bool(whole.fed or whole.audited)

    def _vector_batches(self) -> list[list[frames.Vector]]:
        sums: dict[int, Floats] = {}
        packed = []
        for vectors in (vectors for item in self.measurements for vectors in item.vectors):
            for entry, values in vectors.each():
                if vectors.summed and len(sums.get(entry, values)) == len(values):
                    sums[entry] = sums.get(entry, 0) + values
                else:
                    data = values.astype("<f4" if vectors.single else "<f8").tobytes()
                    packed.append(frames.Vector(entry, data, vectors.single))
        packed += (frames.Vector(entry, frames.pack_floats(total)) for entry, total in sums.items())
        return _batches(packed)

    def _fill(self, frame: frames.StepFrame) -> None:
        frame.final, frame.signals, frame.lead = self.final, sorted(self.signals), self.lead
        if self.measurements:
            self._pack_records(frame)
        if self.losses and self.loss_is_readable:
            frame.loss = sum(float(loss.values()[0]) for loss in self.losses)
        if fed := {forward: tokens for forward, tokens in self.forwards.items() if tokens is not None}:
            first = min(fed, key=lambda forward: forward[1])[0]
            frame.tokens = float(sum(tokens for (site, _), tokens in fed.items() if site == first))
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
        frame.grad_divisor, frame.logged = self.grad_divisor, self._logged_totals()
        samples = [item for ids in self.sample_ids for item in ids.value.tolist()][: frames.MAX_SAMPLE_IDS]
        frame.sample_ids = [notices.encodable(it) if isinstance(it, str) else it for it in samples]
        frame.summands = [frames.Summand(*term[:3], _packed(term.result)) for term in self.terms]
        for entries, witnesses, *by_hand in self.late_reads:
            packed = [frames.Witness(entry, _packed(old), _packed(new)) for entry, old, new in witnesses]
            frame.late_reads.append(frames.LateRead(frames.pack_entry_ids(entries), packed, *by_hand))

    def _pack_records(self, frame: frames.StepFrame) -> None:
        ordered = sorted(self.measurements, key=lambda item: item.moment)
        ids = np.fromiter(itertools.chain.from_iterable(item.entries for item in ordered), np.int64)
        records = np.concatenate([item.result.records() for item in ordered])
        numbers = self.micro_batch_numbers()
        forwards = None
        if any(numbers.values()):
            counts = [len(item.entries) for item in ordered]
            forwards = np.repeat([numbers.get(item.forward, frames.POOLED) for item in ordered], counts)
        if np.bincount(ids).max(initial=0) > 1:
            in_time = np.argsort(np.unique(ids, return_index=True)[1])
            if forwards is not None:
                sizes = np.where(records[:, summary.NONFINITE] > 0, np.inf, summary.sum_of_squares(records))
                loudest_first = np.lexsort((-sizes, ids))
                forwards = forwards[loudest_first[summary.run_starts(ids[loudest_first])]][in_time]
            ids, records = summary.merge_by_key(ids, records)
            ids, records = ids[in_time], records[in_time]
        frame.entries, frame.records = frames.pack_entry_ids(ids), frames.pack_floats(records)
        frame.micro_batches = b"" if forwards is None else forwards.astype("<i4").tobytes()

    def _add_own_facts(self, frame: frames.StepFrame) -> None:
        """What tells this rank from the others."""
        frame.peak_memory, frame.fresh_state_at = self.peak_memory, self.fresh_state_at
        frame.phases = totals.add_phases([lap.phases() for lap in self.laps])
        frame.compiled = any(lap.compiled for lap in self.laps)
        frame.batch_fingerprint = totals.add_fingerprints([int(batch.value[0]) for batch in self.batches])
        for entries, sums in self.fingerprints:
            frame.fingerprinted += frames.pack_entry_ids(entries)
            frame.fingerprints += frames.pack_floats(sums.value)

    def _logged_totals(self) -> dict[str, frames.Logged]:
        calls = defaultdict(list)
        for name, reading, is_scalar in self.logged:
            calls[name].append(reading.value[0] if is_scalar else reading.value)
        logged = {name: totals.add_logs(name, values, len(values)) for name, values in calls.items()}
        for name in (name for name, log in logged.items() if log.total == []):
            notices.note(f"log({name}=...) is empty on steps in which it is given several lengths.")
        return logged


def _packed(scaled: Scaled) -> bytes:
    return frames.pack_floats(scaled.values())


def _batches(items: list[_Bulky]) -> list[list[_Bulky]]:
    """At least one."""
    batches: list[list[_Bulky]] = [[]]
    size = 0
    for item in items:
        if (size := size + 200 + len(item.values)) > _BATCH_BYTES:
            size = len(item.values)
            batches.append([])
        batches[-1].append(item)
    return batches
