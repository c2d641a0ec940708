"""Whether each reduced gradient has the mean of the ranks' own."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.judging.tolerance import Tolerance

# Of rms / sqrt(elements), the size of a mean that cancels. A reduction in bfloat16 stays within it.
_ROUNDING_OF_A_MEAN = 0.05
# Of the rms, for a mean that the probe summed in float32.
_ROUNDING_OF_A_SUM = 1e-6
_STEP = ("attempt", "step")
_GRADIENT = (*_STEP, "name")


def judged_means(run: Run, tolerance: Tolerance) -> Iterator[tuple[int, pl.DataFrame]]:
    """For some steps at a time: how many gradients were checked, and those whose `mean` is not `local`."""
    count, local = pl.col("count"), pl.col("local")
    noise = pl.col("rms") * (_ROUNDING_OF_A_MEAN / count.sqrt() + _ROUNDING_OF_A_SUM)
    # Under sequence parallelism, the copies of an unsharded weight's gradient are summed.
    peers = pl.when(count == pl.col("held")).then((count / pl.col("held")).round().max().over(_STEP))
    divisor = pl.col("grad_divisor").fill_null(1)
    for chunk in run.chunks("grad_local", columns=("name", "rank", "count", "nonfinite", "mean", "rms")):
        both = _side_by_side(run, chunk)
        figures = both.select(
            "mean",
            slack=noise / divisor,
            plain=local / divisor,
            summed=local * peers / divisor,
            tied=(local + pl.col("twin")) / divisor,
        )
        reduced, slack, *ways = (column.to_numpy() for column in figures)
        misses = [tolerance.exceeded(reduced, way, slack=slack) for way in ways]
        yield len(both), both.filter(np.logical_and.reduce(misses))


def _side_by_side(run: Run, chunk: pl.DataFrame) -> pl.DataFrame:
    """Copies and even shards hold each element equally often, so their pooled mean is the whole's."""
    count, steps = pl.col("count"), chunk["step"].to_numpy()
    part = run.between(steps.min(), steps.max())
    reduced = part.frame("tensors", ("grad",), ("name", "count", "nonfinite", "mean"))
    complete = part.frame("steps", columns=["missing_ranks", "grad_divisor"]).filter(
        pl.col("missing_ranks").list.len() == 0
    )
    local = (
        chunk.join(complete, _STEP)
        .group_by(_GRADIENT)
        .agg(
            local=(pl.col("mean") * count).sum() / count.sum(),
            rms=pl.col("rms").max(),
            held=count.max(),
            spoilt=pl.col("nonfinite").sum(),
            grad_divisor=pl.col("grad_divisor").first(),
        )
    )
    # The daemon keeps one name for a weight that is tied across pipeline stages.
    twins = local.join(reduced, _GRADIENT, "anti").select(*_STEP, "held", twin="local")
    both = reduced.join(local, _GRADIENT).filter(pl.col("spoilt") + pl.col("nonfinite") == 0)
    return both.join(twins.unique((*_STEP, "held")), (*_STEP, "held"), "left")
