"""The figures of the loss, the gradient norm, the throughput and validation."""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl
from msgspec import Struct

from trainvitals_daemon.analysis.series import LOSS_COLUMNS, Series, best_series, series
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.step import NORM_COLUMNS

JUMP_RATIO = 1.5
_TRAINING_STEPS = 20
_OVERFIT_RISE = 0.05


class Spread(Struct):
    """Over the finite values. `std` is the population's."""

    mean: float
    std: float
    min: float
    min_step: int
    max: float
    max_step: int


class Loss(Struct):
    source: str
    first: float
    last: float
    minimum: float | None
    minimum_step: int | None
    reduction: float | None
    reduction_share: float | None
    nonfinite_steps: int
    # The first steps of the incidents that had a loss spike.
    spikes: list[int]
    # The steps whose loss is above 1.5 times the one before.
    jumps: list[int]


class GradientNorm(Struct):
    source: str
    mean: float | None
    min: float | None
    max: float | None
    max_step: int | None
    nonfinite_steps: int
    # The latest, and whether there were others.
    clip_threshold: float | None
    clip_threshold_varied: bool
    # Of the steps on which it is known whether the job clipped.
    clipped_share: float | None


class Throughput(Struct):
    tokens_per_second: Spread | None
    step_seconds: Spread | None


class Validation(Struct):
    points: int
    last: float
    last_step: int
    best: float | None
    best_step: int | None
    # The mean of the last 20 training losses up to `last_step`, and `last` less that.
    training: float | None
    gap: float | None
    # Two points or more after its best it is 5% worse, while the training loss has fallen.
    overfitting: bool


def spread_of(known: Series) -> Spread | None:
    steps, values = known.finite()
    if not len(values):
        return None
    low, high = values.argmin(), values.argmax()
    extremes = float(values[low]), int(steps[low]), float(values[high]), int(steps[high])
    return Spread(float(values.mean()), float(values.std()), *extremes)


def loss_of(steps: pl.DataFrame, incidents: Sequence[Row]) -> Loss | None:
    if (best := best_series(steps, LOSS_COLUMNS)) is None:
        return None
    source, loss = best
    first, last, spread = float(loss.values[0]), float(loss.values[-1]), spread_of(loss)
    reduction = first - last if math.isfinite(first - last) else None
    before, after = loss.values[:-1], loss.values[1:]
    # A ratio says nothing of a loss that is not positive, nor across a restart.
    jumped = (before > 0) & (after > JUMP_RATIO * before) & (np.diff(loss.steps) > 0)
    return Loss(
        source=source,
        first=first,
        last=last,
        minimum=spread.min if spread else None,
        minimum_step=spread.min_step if spread else None,
        reduction=reduction,
        reduction_share=reduction / first if reduction is not None and first > 0 and last >= 0 else None,
        nonfinite_steps=_count_nonfinite(loss),
        spikes=[it["step"] for it in incidents if "loss_spike" in (it["kind"], *(it["symptoms"] or ()))],
        jumps=loss.steps[1:][jumped].tolist(),
    )


def gradient_norm_of(steps: pl.DataFrame) -> GradientNorm | None:
    if (best := best_series(steps, NORM_COLUMNS)) is None:
        return None
    source, norm = best
    spread, thresholds = spread_of(norm), series(steps, "clip_threshold").values
    # A log may give the threshold without saying what came of it.
    whole_norm = pl.coalesce("reported_grad_norm", "grad_norm").fill_nan(None)
    clipped = steps.select(pl.coalesce("clipped", whole_norm > pl.col("clip_threshold")).mean()).item()
    return GradientNorm(
        source=source,
        mean=spread.mean if spread else None,
        min=spread.min if spread else None,
        max=spread.max if spread else None,
        max_step=spread.max_step if spread else None,
        nonfinite_steps=_count_nonfinite(norm),
        clip_threshold=float(thresholds[-1]) if len(thresholds) else None,
        clip_threshold_varied=len(np.unique(thresholds)) > 1,
        clipped_share=clipped,
    )


def throughput_of(steps: pl.DataFrame) -> Throughput | None:
    spreads = [spread_of(series(steps, column)) for column in Throughput.__struct_fields__]
    return Throughput(*spreads) if any(spreads) else None


def validation_of(steps: pl.DataFrame) -> Validation | None:
    validation, loss = series(steps, "val_loss"), series(steps, "loss").finite()
    if not len(validation.steps):
        return None

    def training_at(step: int) -> float | None:
        recent = loss.values[loss.steps <= step][-_TRAINING_STEPS:]
        return float(recent.mean()) if len(recent) else None

    last, last_step, spread = float(validation.values[-1]), int(validation.steps[-1]), spread_of(validation)
    training, then = training_at(last_step), training_at(spread.min_step) if spread else None
    overfitting = (
        spread is not None
        and (validation.steps > spread.min_step).sum() >= 2
        and last - spread.min > _OVERFIT_RISE * abs(spread.min)
        and training is not None
        and then is not None
        and training < then
    )
    return Validation(
        points=len(validation.steps),
        last=last,
        last_step=last_step,
        best=spread.min if spread else None,
        best_step=spread.min_step if spread else None,
        training=training,
        gap=last - training if training is not None and math.isfinite(last) else None,
        overfitting=bool(overfitting),
    )


def _count_nonfinite(known: Series) -> int:
    return int((~np.isfinite(known.values)).sum())
