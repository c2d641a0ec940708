"""Runs the live detectors over a log's steps."""

import itertools
from collections.abc import Iterator

import numpy as np
import polars as pl

from trainvitals.protocol import summary
from trainvitals.protocol.alerting import RULE_TABLES
from trainvitals.protocol.catalogue import TABLES
from trainvitals.protocol.frames import Entry, Place, Position
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.archive.columns import conformed, schema_of
from trainvitals_daemon.archive.reader import ALL_STEPS
from trainvitals_daemon.detectors.incidents import Incidents
from trainvitals_daemon.importers.details import Details
from trainvitals_daemon.merge.index import TENSOR, TensorIndex
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.merge.tensors import Tensors

# A log does not say how many tokens were sampled. And its mean cosine may be of centred rows.
_ASSUMED = {"collapse": {"rows": 64, "mean_cosine": None}}
_RECORD = {
    summary.COUNT: pl.col("count"),
    summary.NONFINITE: pl.col("nonfinite"),
    summary.ZEROS: pl.col("zeros"),
    summary.MEAN: pl.col("mean"),
    summary.M2: (pl.col("norm") ** 2 - pl.col("count") * pl.col("mean") ** 2).clip(0),
    summary.MIN: pl.col("min"),
    summary.MAX: pl.col("max"),
}


def replay(attempt: int, rows: list[Row], details: Details, loaded: Settings) -> list[Row]:
    """The attempt's rows of `alerts`."""
    incidents, index = Incidents(loaded.rules, loaded.silence), TensorIndex()
    steps = [row["step"] for row in rows]
    streams = {
        table: _by_step(details, table, attempt, steps)
        for table in dict.fromkeys(("tensors", "experts", "collapse", *RULE_TABLES))
        if table in TABLES and next(details.chunks(table, (), ALL_STEPS), None) is not None
    }
    events = []
    for row in rows:
        frames = {table: frame for table, stream in streams.items() if (frame := next(stream)) is not None}
        tensors = _tensors(index, frames.pop("tensors")) if "tensors" in frames else None
        tables = {
            table: [it | _ASSUMED.get(table, {}) for it in frame.iter_rows(named=True)]
            for table, frame in frames.items()
        }
        events += incidents.observe(MergedStep(row, tensors, tables=tables))
    latest = {(event.row["step"], event.row["kind"]): event.row for event in [*events, *incidents.finish()]}
    return [dict.fromkeys(TABLES["alerts"]) | latest[key] | {"attempt": attempt} for key in sorted(latest)]


def _by_step(details: Details, table: str, attempt: int, steps: list[int]) -> Iterator[pl.DataFrame | None]:
    """For each of the ascending steps, its rows or None."""

    def groups() -> Iterator[tuple[int, pl.DataFrame]]:
        for chunk in details.chunks(table, (), ALL_STEPS):
            rows = conformed(chunk.filter(attempt=attempt), schema_of(table))
            if table == "tensors":
                rows = rows.drop_nulls(["count", "mean", "norm"])
            starts = summary.run_starts(rows["step"].to_numpy()).tolist()
            for start, end in itertools.pairwise([*starts, len(rows)]):
                yield rows["step"][start], rows[start:end]

    upcoming = groups()
    group = next(upcoming, None)
    for step in steps:
        while group is not None and group[0] < step:
            group = next(upcoming, None)
        yield group[1] if group is not None and group[0] == step else None


def _tensors(index: TensorIndex, rows: pl.DataFrame) -> Tensors:
    entries = [
        Entry(signal, name, layer=layer, position=Position(stack or ""))
        for signal, name, layer, stack in rows.select("signal", "name", "layer", "stack").iter_rows()
    ]
    ids = index.register(entries, Place())[:, TENSOR]
    records = np.full((len(rows), summary.WIDTH), np.nan)
    figures = (figure.cast(pl.Float64).alias(str(at)) for at, figure in _RECORD.items())
    records[:, list(_RECORD)] = rows.select(figures).to_numpy()
    order = np.argsort(ids)
    return Tensors(index, ids[order], records[order], np.ones(len(rows), bool))
