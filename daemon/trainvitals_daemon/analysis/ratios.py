"""How the residual stream grows with depth, and from one call of a stack to the next."""

import polars as pl
from msgspec import Struct

from trainvitals_daemon.archive.columns import best_known, joined
from trainvitals_daemon.archive.reader import Run


class Ratios(Struct):
    """The last layer over the first, or the last cycle over the first, after one kind of part."""

    stack: str
    part: str | None
    # Of the token norm: on the first step that has one, on the last, and the largest.
    first_norm_ratio: float
    norm_ratio: float
    max_norm_ratio: float
    # Of the variance, on that last step.
    var_ratio: float | None
    step: int
    partial: bool


def depth_ratios(run: Run) -> list[Ratios]:
    return _ratios(run, "stacks", "cycle")


def cycle_ratios(run: Run) -> list[Ratios]:
    """Of the means over layers."""
    return _ratios(run, "cycles", "name")


def _ratios(run: Run, table: str, pooled_over: str) -> list[Ratios]:
    columns = ["stack", "part", pooled_over, "norm_ratio", "var_ratio", "partial"]
    rows = joined(
        best_known(chunk).filter(pl.col(pooled_over).is_null()).drop_nulls("norm_ratio")
        for chunk in run.chunks(table, columns=columns)
    )
    if not len(rows):
        return []
    ratio = pl.col("norm_ratio")
    groups = (
        rows.filter(~pl.col("partial") | pl.col("partial").all().over("stack", "part"))
        .group_by("stack", "part", maintain_order=True)
        .agg(
            pl.col("norm_ratio", "var_ratio", "step", "partial").last(),
            first_norm_ratio=ratio.first(),
            max_norm_ratio=ratio.max(),
        )
    )
    return [Ratios(**row) for row in groups.iter_rows(named=True)]
