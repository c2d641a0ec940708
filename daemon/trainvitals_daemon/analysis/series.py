"""One column of `steps` as arrays, and which column stands for the loss and the gradient norm."""

from typing import NamedTuple

import numpy as np
import polars as pl

from trainvitals.protocol.summary import Floats, Indices
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.merge.step import NORM_COLUMNS

LOSS_COLUMNS = {"merged": "loss", "partial": "partial_loss"}
_CURVE_COLUMNS = (
    *LOSS_COLUMNS.values(),
    *NORM_COLUMNS.values(),
    *("val_loss", "lr", "clip_threshold", "clipped", "tokens_per_second", "step_seconds"),
    *("time", "skipped", "missing_ranks"),
)


class Series(NamedTuple):
    """Only the steps on which the value is known."""

    steps: Indices
    values: Floats

    def finite(self) -> "Series":
        kept = np.isfinite(self.values)
        return Series(self.steps[kept], self.values[kept])


def read_curves(run: Run) -> pl.DataFrame:
    """The columns of `steps` that the curves need."""
    steps = run.frame("steps", columns=_CURVE_COLUMNS)
    if not len(steps):
        raise UserError(f"{run.folder} has no steps {'yet' if run.span == Run.span else 'in that range'}")
    return steps


def series(steps: pl.DataFrame, column: str) -> Series:
    if column not in steps or steps[column].dtype.is_nested():
        return Series(np.empty(0, np.int64), np.empty(0))
    known = steps.select("step", column).drop_nulls()
    return Series(known["step"].to_numpy(), known[column].cast(pl.Float64).to_numpy())


def best_series(steps: pl.DataFrame, columns: dict[str, str]) -> tuple[str, Series] | None:
    """The first of the columns that has any value, and its source. They differ in meaning, so never a mix."""
    found = ((source, series(steps, column)) for source, column in columns.items())
    return next((it for it in found if len(it[1].steps)), None)
