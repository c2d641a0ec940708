"""Thins a table of any length, a chunk at a time, to a bounded number of points for each of its series."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from trainvitals.protocol.summary import Floats, Indices, Mask
from trainvitals_daemon.charts.model import Line, broken
from trainvitals_daemon.merge.scalars import Row

MOST_POINTS, _FEWEST_POINTS = 400, 12
_AROUND_INCIDENT = 3
_POINT = ["attempt", "point"]


@dataclass(frozen=True)
class Axis:
    first: int
    last: int
    # The first steps of the incidents, around which each step keeps a point of its own.
    incidents: Sequence[int] = ()

    def edges(self, points: int) -> Indices:
        around = np.arange(-_AROUND_INCIDENT, _AROUND_INCIDENT + 2)
        detailed = [step + around for step in self.incidents[: points // (4 * len(around))]]
        even = np.linspace(self.first, self.last + 1, points + 1).astype(np.int64)
        return np.unique(np.concatenate([even, *detailed]))


@dataclass
class Grid:
    """A row for each of `keys`, and a column for each of `steps`, in order of attempt."""

    keys: list[Row]
    steps: Floats
    # NaN where a row was written but its value is unknown.
    values: dict[str, Floats]
    present: Mask
    # The most steps between the first and last that one column stands for; 0 if none was thinned.
    reach: int = 0
    partial: bool = False

    def __bool__(self) -> bool:
        return bool(self.keys)

    def distinct(self, label: str) -> list[Any]:
        return list(dict.fromkeys(key[label] for key in self.keys))

    def where(self, test: Callable[[Row], object] = bool, **labels: object) -> "Grid":
        wanted = labels.items()
        return self.take([at for at, key in enumerate(self.keys) if wanted <= key.items() and test(key)])

    def take(self, rows: list[int]) -> "Grid":
        values = {name: it[rows] for name, it in self.values.items()}
        keys = [self.keys[at] for at in rows]
        return Grid(keys, self.steps, values, self.present[rows], self.reach, self.partial)

    def ordered(self, by: Callable[[Row], Any]) -> "Grid":
        return self.take(sorted(range(len(self.keys)), key=lambda at: by(self.keys[at])))

    def lines(self, figure: str, label: Callable[[Row], str]) -> list[Line]:
        rows = zip(self.keys, self.present, self.values[figure], strict=True)
        return [
            Line(label(key), *broken(self.steps[present], values[present])) for key, present, values in rows
        ]

    def notes(self) -> list[str]:
        thinning = f"a point stands for up to {self.reach + 1:,} steps, and keeps their peak or dip"
        return [thinning] * bool(self.reach) + ["partial: some ranks only"] * self.partial


class Thinner:
    """Keeps one of each stretch's own values: its highest, or its lowest where that stands out far more."""

    def __init__(self, axis: Axis, keys: Sequence[str], figures: Sequence[str], cells: int = 200_000) -> None:
        """`cells` bounds series times points, by the number of series in the first chunk."""
        self._axis, self._keys, self._figures, self._cells = axis, list(keys), list(figures), cells
        self._edges: Indices | None = None
        self._parts: list[pl.DataFrame] = []
        self._partial = False

    def add(self, chunk: pl.DataFrame) -> None:
        if not len(chunk):
            return
        if self._edges is None:
            points = self._cells // chunk.select(self._keys).n_unique()
            self._edges = self._axis.edges(min(max(points, _FEWEST_POINTS), MOST_POINTS))
        self._partial |= "partial" in chunk and chunk["partial"].any()
        figures = [pl.col(name).cast(pl.Float64) for name in self._figures]
        rows = chunk.with_columns(
            *(pl.when(figure.is_finite()).then(figure).name.keep() for figure in figures),
            point=np.searchsorted(self._edges, chunk["step"].to_numpy(), "right"),
        )
        self._parts.append(
            rows.group_by(*_POINT, *self._keys, maintain_order=True).agg(
                pl.col("step").min().alias("first"),
                pl.col("step").max().alias("last"),
                *(
                    getattr(pl.col(self._figures), how)().name.prefix(f"{how} ")
                    for how in ("min", "max", "sum", "count")
                ),
            )
        )
        # Only a stretch that spans chunks is there twice, unless it spans very many.
        if len(self._parts) > MOST_POINTS // 16:
            self._parts = [self._merged().select(self._parts[0].columns)]

    def add_all(self, chunks: Iterable[pl.DataFrame]) -> Grid:
        for chunk in chunks:
            self.add(chunk)
        return self.grid()

    def grid(self) -> Grid:
        if not self._parts:
            return Grid(
                [], np.empty(0), dict.fromkeys(self._figures, np.empty((0, 0))), np.empty((0, 0), bool)
            )
        cells = self._merged()
        keys = cells.select(self._keys).unique(maintain_order=True)
        points = cells.group_by(_POINT).agg(pl.col("first").min(), pl.col("last").max()).sort(_POINT)
        cells = cells.join(keys.with_row_index("row"), self._keys, nulls_equal=True)
        cells = cells.join(points.select(_POINT).with_row_index("column"), _POINT)
        at = cells["row"].to_numpy(), cells["column"].to_numpy()
        present = np.zeros((len(keys), len(points)), bool)
        present[at] = True
        values = {name: np.full(present.shape, np.nan) for name in self._figures}
        for name in self._figures:
            low, high, mean = (
                pl.col(f"min {name}"),
                pl.col(f"max {name}"),
                pl.col(f"sum {name}") / pl.col(f"count {name}"),
            )
            # A minimum's peak is its lowest.
            is_dip = pl.lit(True) if name == "min" else mean - low > 2 * (high - mean)
            values[name][at] = cells.select(pl.when(is_dip).then(low).otherwise(high)).to_series().to_numpy()
        first, last = points["first"].to_numpy(), points["last"].to_numpy()
        middles = ((first + last) // 2).astype(float)
        return Grid(keys.to_dicts(), middles, values, present, int((last - first).max()), self._partial)

    def _merged(self) -> pl.DataFrame:
        starting = pl.selectors.starts_with
        return (
            pl.concat(self._parts)
            .group_by(*_POINT, *self._keys, maintain_order=True)
            .agg(
                starting("first", "min ").min(),
                starting("last", "max ").max(),
                starting("sum ", "count ").sum(),
            )
        )


def summed(
    chunks: Iterable[pl.DataFrame], edges: Indices, keys: Sequence[str], column: str
) -> dict[tuple[Any, ...], tuple[Floats, Floats]]:
    """By key and length of the vectors in `column`: each stretch's middle step, and their sums as columns."""
    totals: dict[tuple[Any, ...], tuple[Floats, Floats, Floats]] = {}
    size = len(edges) + 1
    for chunk in chunks:
        rows = chunk.with_columns(length=pl.col(column).list.len()).filter(pl.col("length") > 0)
        for key, group in rows.partition_by(*keys, "length", as_dict=True).items():
            if key not in totals:
                totals[key] = np.zeros((size, key[-1])), np.full(size, np.inf), np.full(size, -np.inf)
            sums, first, last = totals[key]
            steps = group["step"].to_numpy()
            points = np.searchsorted(edges, steps, "right")
            np.add.at(sums, points, group[column].list.to_array(key[-1]).to_numpy())
            np.minimum.at(first, points, steps)
            np.maximum.at(last, points, steps)
    return {
        key: ((first[first <= last] + last[first <= last]) // 2, sums[first <= last].T)
        for key, (sums, first, last) in totals.items()
    }


def natural_order(name: str | None) -> list[str | int]:
    """Puts layers.10 after layers.9."""
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]+)", name or ""))]
