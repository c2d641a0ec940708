"""A step's scalars, per rank and for the whole job."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np

from trainvitals.protocol import totals
from trainvitals.protocol.catalogue import TABLES
from trainvitals.protocol.frames import Clip, Logged, Phases, Place
from trainvitals.protocol.proofs import Testimony
from trainvitals_daemon.merge.partial import RankFrame
from trainvitals_daemon.text import printable

Row: TypeAlias = dict[str, Any]

# torch's clipper adds it to the norm before dividing.
_CLIP_EPSILON = 1e-6


@dataclass(slots=True)
class RankStep:
    """One rank's frames of a step, added up."""

    items: Sequence[RankFrame]
    loss: float | None
    loss_is_logged: bool
    tokens: float | None
    seconds: float | None

    @classmethod
    def of(cls, items: Sequence[RankFrame]) -> "RankStep":
        if len(items) == 1 and not (frame := items[0].frame).logged and frame.skipped is not None:
            return cls(items, frame.loss, False, frame.tokens, frame.seconds)
        loss, tokens = (_pooled(items, name) for name in ("loss", "tokens"))
        # A long step is sent in parts, and the job may have ended before the last.
        has_ended = any(item.frame.skipped is not None for item in items)
        inferred = _sum(item.frame.loss for item in items)
        # No further part could make it finite.
        inferred = inferred if has_ended or not math.isfinite(inferred or 0) else None
        return cls(
            items,
            cast(float, loss.total) / loss.calls if loss else inferred,
            loss is not None,
            cast(float, tokens.total) if tokens else _sum(item.frame.tokens for item in items if has_ended),
            _sum(item.frame.seconds for item in items),
        )

    @property
    def number(self) -> int:
        return self.items[-1].rank

    @property
    def place(self) -> Place:
        return self.items[-1].place

    @property
    def phases(self) -> Phases | None:
        return totals.add_phases([item.frame.phases for item in self.items if item.frame.skipped is not None])

    @property
    def testimonies(self) -> list[Testimony]:
        return [item.frame.testimony for item in self.items if item.frame.testimony is not None]

    def took(self, signal: str) -> bool:
        return any(signal in item.frame.signals for item in self.items)

    @property
    def peak_memory(self) -> int | None:
        return max(filter(None, (item.frame.peak_memory for item in self.items)), default=None)

    @property
    def batch_fingerprint(self) -> int | None:
        parts = (item.frame.batch_fingerprint for item in self.items)
        return totals.add_fingerprints([part for part in parts if part is not None])

    def row(self) -> Row:
        last, phases, batch = self.items[-1], self.phases, self.batch_fingerprint
        return {
            "rank": last.rank,
            "host": printable(last.identity.host),
            "device": printable(last.place.device),
            "loss": self.loss,
            "tokens": self.tokens,
            "step_seconds": self.seconds,
            **{f"{name}_seconds": phases and phases[at] for at, name in enumerate(Phases._fields)},
            "peak_memory_bytes": self.peak_memory,
            "batch_fingerprint": None if batch is None else f"0x{batch:014x}",
            "sample_ids": [sample for item in self.items for sample in item.frame.sample_ids] or None,
        }


def merge_scalars(ranks: Sequence[RankStep], all_present: bool) -> Row:
    items = [item for rank in ranks for item in rank.items]
    ended = [item.frame for item in items if item.frame.skipped is not None]
    logged_loss = [rank for rank in ranks if rank.loss_is_logged]
    losses, losses_whole = _per_data_rank(logged_loss or ranks, lambda rank: rank.loss, max)
    tokens, tokens_whole = _per_data_rank(ranks, lambda rank: rank.tokens, min)
    loss = _mean(losses)
    # One rank's log of the loss is often the job's already; inferred losses must all be there.
    loss_whole = losses_whole or (all_present and bool(logged_loss))
    total_tokens = _sum(tokens) if tokens_whole else None
    seconds = _mean([rank.seconds for rank in ranks if rank.seconds is not None])
    divisors = {item.frame.grad_divisor for item in items} - {None}
    return {
        "time": max(frame.time for frame in ended or [item.frame for item in items]),
        "loss": loss if loss_whole else None,
        "partial_loss": None if loss_whole else loss,
        "tokens": total_tokens,
        "tokens_per_second": total_tokens / seconds if total_tokens is not None and seconds else None,
        "step_seconds": seconds,
        "skipped": any(frame.skipped for frame in ended) if ended else None,
        "grad_divisor": divisors.pop() if len(divisors) == 1 else None,
        **_clipping(ranks),
        **_rates(items),
        **_logged(items),
    }


def _per_data_rank(
    ranks: Sequence[RankStep], value_of: Callable[[RankStep], float | None], end: Callable[..., int]
) -> tuple[list[float], bool]:
    """A value per data-parallel rank from the pipeline's first or last stage, and whether that is all."""
    places = [(rank.place, value) for rank in ranks if (value := value_of(rank)) is not None]
    if not places:
        return [], False
    stage = end(end(place.stages, default=0) for place, _ in places)
    values = {place.data_index: value for place, value in reversed(places) if stage in place.stages}
    return list(values.values()), len(values) >= places[0][0].data_ranks


def _clipping(ranks: Sequence[RankStep]) -> Row:
    calls = [clips for rank in ranks if (clips := [clip for item in rank.items for clip in item.frame.clips])]
    if not calls:
        return {}
    norms = [(clips[0].threshold, _reported(clips)) for clips in zip(*calls, strict=False)]
    verdicts = [
        None if norm is None or math.isnan(limit + norm) else norm + _CLIP_EPSILON > limit
        for limit, norm in norms
    ]
    # Calls for one group or model each return no norm of the whole.
    threshold, norm = min(limit for limit, _ in norms), norms[0][1]
    is_one_norm = all(other == norm for _, other in norms[1:])
    if not is_one_norm and len({limit for limit, _ in norms}) > 1:
        threshold = math.nan
    return {
        "reported_grad_norm": norm if is_one_norm else None,
        "clip_threshold": None if math.isnan(threshold) else threshold,
        "clipped": True if any(verdicts) else None if None in verdicts else False,
    }


def _reported(clips: Sequence[Clip]) -> float | None:
    """None unless the ranks were told one and the same norm, or all the shards of one."""
    shards: dict[int, float] = {}
    for clip in clips:
        if clip.norm is None:
            return None
        other = shards.setdefault(clip.shard, clip.norm)
        if not (
            math.isclose(other, clip.norm, rel_tol=1e-3) or (math.isnan(other) and math.isnan(clip.norm))
        ):
            return None
    return math.hypot(*shards.values()) if len(shards) == clips[0].shards else None


def _rates(items: Sequence[RankFrame]) -> Row:
    heard = (rate for item in reversed(items) for rate in item.frame.rates)
    rates = {rate.group: rate for rate in sorted(heard, key=lambda rate: rate.value is not None)}
    if not rates:
        return {}
    largest = max(sorted(rates), key=lambda group: rates[group].elements)
    return {"lr" if group == largest else f"lr/{group}": rates[group].value for group in sorted(rates)}


def _logged(items: Sequence[RankFrame]) -> Row:
    row = {}
    for name in dict.fromkeys(name for item in items for name in item.frame.logged):
        if name not in ("loss", "tokens") and (pooled := _pooled(items, name)):
            taken = name in TABLES["steps"] or name.startswith(("lr/", "logged/"))
            row[printable(f"logged/{name}" if taken else name)] = np.divide(
                pooled.total, pooled.calls
            ).tolist()
    return row


def _pooled(items: Sequence[RankFrame], name: str) -> Logged | None:
    if not (logs := [item.frame.logged[name] for item in items if name in item.frame.logged]):
        return None
    pooled = totals.add_logs(name, [log.total for log in logs], sum(log.calls for log in logs))
    return None if pooled.total == [] else pooled


def _sum(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return sum(present) if present else None


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
