"""A run's tables, thinned for drawing. Each is read once, however many figures show it."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import polars as pl

from trainvitals_daemon.analysis.series import read_curves
from trainvitals_daemon.archive.columns import best_known
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.charts.grids import Axis, Grid, Thinner

TENSOR_FIGURES = ("norm", "mean", "min", "max", "zeros", "nonfinite")
_TENSOR_KEYS = ("name", "cycle", "layer")
LAYER_COLUMNS = (*_TENSOR_KEYS, "norm", "count", "nonfinite")


class Survey:
    def __init__(self, run: Run, tensor_cells: int = 0) -> None:
        """With `tensor_cells`, that many points of single tensors are kept, over all the signals."""
        self.run = run
        self.steps = read_curves(run)
        self.incidents = run.rows("alerts")
        steps = self.steps["step"].to_numpy()
        marks = sorted(self.incidents, key=lambda incident: incident["severity"] != "critical")
        self.axis = Axis(int(steps.min()), int(steps.max()), [incident["step"] for incident in marks])
        self.signals = sorted({*run.signals("tensors"), *run.signals("partial_tensors")})
        self._cells = tensor_cells // max(len(self.signals), 1)
        self._tensors: dict[str, Grid] = {}

    def table(self, table: str, keys: Sequence[str], figures: Sequence[str]) -> Grid:
        chunks = self.run.chunks(table, columns=[*keys, *figures, "partial"])
        return Thinner(self.axis, keys, figures).add_all(map(best_known, chunks))

    def layers(self, signal: str, per_element: bool) -> Grid:
        """Each layer's `value`: the norm of its tensors, or their root mean square."""
        layers, tensors = Thinner(self.axis, ["layer"], ["value"]), self._tensor_thinner()
        for chunk in tensor_rows(self.run, signal, [*LAYER_COLUMNS, *TENSOR_FIGURES * bool(self._cells)]):
            layers.add(per_layer(chunk, signal, per_element))
            if self._cells:
                tensors.add(chunk)
        self._tensors[signal] = tensors.grid()
        return layers.grid()

    def tensors(self, signal: str) -> Grid:
        if signal in self._tensors:
            return self._tensors.pop(signal)
        return self._tensor_thinner().add_all(tensor_rows(self.run, signal, [*_TENSOR_KEYS, *TENSOR_FIGURES]))

    @cached_property
    def residual(self) -> Grid:
        keys, figures = ["stack", "part", "layer", "cycle"], ["token_norm", "var"]
        return Thinner(self.axis, keys, figures).add_all(tensor_rows(self.run, "residual", [*keys, *figures]))

    @cached_property
    def stacks(self) -> Grid:
        """With each call's sizes over the first call's, taken before thinning pairs them with other steps."""
        keys, figures = ["stack", "part", "cycle"], ["token_norm", "var", "norm_ratio", "var_ratio"]
        relative = {
            f"relative_{size}": pl.col(size)
            / pl.col(size).filter(pl.col("cycle") == 0).first().over("step", "stack", "part")
            for size in ("token_norm", "var")
        }
        chunks = self.run.chunks("stacks", columns=[*keys, *figures, "partial"])
        thinner = Thinner(self.axis, keys, [*figures, *relative])
        return thinner.add_all(best_known(chunk).with_columns(**relative) for chunk in chunks)

    def _tensor_thinner(self) -> Thinner:
        return Thinner(self.axis, _TENSOR_KEYS, TENSOR_FIGURES, self._cells)


def tensor_rows(run: Run, signal: str, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Whole tensors if there are any, else what this archive's ranks held."""
    is_whole = False
    for chunk in run.chunks("tensors", (signal,), [*columns, "sampled_fraction"]):
        if is_whole := is_whole or chunk["sampled_fraction"].count() > 0:
            yield chunk
    if not is_whole:
        yield from (
            chunk.with_columns(partial=True) for chunk in run.chunks("partial_tensors", (signal,), columns)
        )


def per_layer(rows: pl.DataFrame, signal: str, per_element: bool) -> pl.DataFrame:
    """A layer's `value` is empty if one of its tensors is unknown or not finite."""
    rows = rows.with_columns(pl.col("layer").fill_null(pl.col("name"))).filter(pl.col("cycle").is_null())
    if signal.startswith("activation"):
        rows = rows.filter(pl.col("name") == pl.col("layer"))
    size = pl.col("count") if per_element else pl.lit(1)
    is_finite = pl.col("nonfinite").fill_null(0) == 0
    is_known = is_finite & pl.col("norm").is_not_null() & size.is_not_null()
    sums = (
        rows.with_columns(square=pl.col("norm") ** 2, is_known=is_known, is_finite=is_finite)
        .group_by("attempt", "step", "layer", maintain_order=True)
        .agg(pl.col("square", "count").sum(), pl.col("is_known", "is_finite").all())
    )
    value = pl.when("is_known").then((pl.col("square") / size).sqrt())
    return sums.with_columns(value=value, partial="partial" in rows)
