"""A step's loss and gradient norms, each with the series of earlier values that it can be compared to."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from trainvitals.protocol import summary
from trainvitals_daemon.detectors.baseline import Baseline
from trainvitals_daemon.merge.step import MergedStep

# Of a batch that is smaller than most.
_SHORT = 0.5
_LABELS = {
    "reported": ", as the job's clipper reported it",
    "partial": " (partial: this node's ranks only)",
}


class Reading(NamedTuple):
    value: float
    source: str
    series: Hashable
    # Non-finite values and skipped steps have detectors of their own.
    usable: bool

    def __str__(self) -> str:
        return f"{self.value:.4g}{_LABELS.get(self.source, '')}"


class Readings(NamedTuple):
    loss: Reading | None
    # The best first.
    norms: list[Reading]
    # How much a rank was fed, in a unit that stays the same from step to step.
    batch: float | None


@dataclass(slots=True)
class Batches:
    """An epoch's last batch may be short. Each sample then weighs more in the loss and the gradient."""

    sizes: Baseline = field(default_factory=Baseline)

    def weight(self, size: float | None, is_new: bool) -> float:
        """What to multiply a departure by."""
        if not size:
            return 1.0
        # Where short batches are common, they are part of what is usual.
        share = size / self.sizes.quantile(0.2)
        if is_new:
            self.sizes.add(size)
        return share if share <= _SHORT else 1.0


def read(merged: MergedStep) -> Readings:
    """Worked out once, since several detectors ask about each step."""
    if __name__ not in merged.memo:
        merged.memo[__name__] = _read(merged)
    readings: Readings = merged.memo[__name__]
    return readings


def _read(merged: MergedStep) -> Readings:
    row, regime = merged.row, merged.regime()
    applied = not row.get("skipped")

    def reading(value: float, source: str, is_logged: bool = False) -> Reading:
        # Comparable only with one over the same optimizers and, if partial, the same ranks.
        series = (
            source,
            is_logged,
            regime,
            source == "partial" and hash(tuple(it.number for it in merged.ranks)),
        )
        return Reading(value, source, series, applied and math.isfinite(value))

    norms = [reading(norm, source) for source, norm in merged.norms().items()]
    for source, column in (("merged", "loss"), ("partial", "partial_loss")):
        if row.get(column) is not None:
            # A logged loss can replace the inferred one in a revision, on another scale.
            is_logged = any(rank.loss_is_logged for rank in merged.ranks)
            return Readings(reading(row[column], source, is_logged), norms, _batch(merged))
    return Readings(None, norms, _batch(merged))


def _batch(merged: MergedStep) -> float | None:
    if merged.tensors is None:
        return merged.row.get("tokens")
    if tokens := [rank.tokens for rank in merged.ranks if rank.tokens]:
        return sum(tokens) / len(tokens)
    outputs = merged.tensors.of_signal("activation").records
    return float(outputs[0, summary.COUNT]) / max(len(merged.ranks), 1) if len(outputs) else None
