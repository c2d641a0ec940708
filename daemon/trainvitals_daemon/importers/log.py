"""A log's records as the tables of a run."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import polars as pl

from trainvitals.protocol.catalogue import TABLES
from trainvitals.protocol.settings import Settings, load
from trainvitals_daemon.archive.columns import conformed, frame_of, schema_of, whole_if_whole
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.importers import module_diag
from trainvitals_daemon.importers.attempts import Attempt, Attempts
from trainvitals_daemon.importers.columns import best_names, column_of
from trainvitals_daemon.importers.details import Details
from trainvitals_daemon.importers.file import LogFile
from trainvitals_daemon.importers.records import Record
from trainvitals_daemon.importers.replay import replay
from trainvitals_daemon.merge.scalars import Row

# The years 2001 to 5138 in seconds. Less is time since the start, and more is in milliseconds.
_EARLIEST, _LATEST = 1e9, 1e11
_OWN_TABLES = ("steps", "alerts")


class Log(Run):
    """Stands in for a run folder. `folder` is the path given, which is usually a file."""

    def __init__(
        self,
        path: Path,
        file: LogFile,
        records: Iterable[Record],
        all_attempts: bool,
        details: Details | None = None,
    ) -> None:
        self.folder = path
        self.name = path.resolve().name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
        reader = Attempts(file)
        attempts = reader.read(records)
        if not attempts:
            raise file.error("it has no step with a number to read")
        self._replaced = {} if all_attempts else _run_again(attempts)
        if hidden := sum(map(len, self._replaced.values())):
            file.note(f"a restart ran {hidden:,} steps again; --all-attempts also shows the earlier ones")
        self._details = details or module_diag.take_layers(file, reader.names, attempts)
        columns = _columns(list(reader.names), attempts)
        if details is None and not {"loss", "grad_norm"} & set(columns.values()):
            file.note("no column is named as a loss or a gradient norm, so no alert on these can be raised")
        blank = _blank("steps") | {"missing_ranks": [], "revision": 0} | dict.fromkeys(columns.values())
        self._by_attempt = {attempt.number: _step_rows(attempt, columns, blank) for attempt in attempts}
        # Shared with the copies that `between` and `recent` make, so that the detectors run once.
        self._replayed: dict[int, list[Row]] = {}
        self.notes = list(file.notes.values())

    def signals(self, table: str = "tensors") -> list[str]:
        return self._details.signals(table)

    def each_row(self, table: str) -> Iterator[Row]:
        if table not in _OWN_TABLES:
            return (row for chunk in self.chunks(table) for row in _with_whole_counts(chunk.to_dicts()))
        return (
            row
            for attempt, rows in (self._by_attempt if table == "steps" else self._alerts()).items()
            for row in rows
            if self._is_in_span(table, row) and row["step"] not in self._replaced.get(attempt, ())
        )

    def _is_in_span(self, table: str, row: Row) -> bool:
        """An incident that began earlier may reach into it."""
        last = row["end_step"] if table == "alerts" else row["step"]
        return bool(row["step"] < self.span.stop and (last is None or last >= self.span.start))

    def _visible(self, table: str, signals: tuple[str, ...], kept: set[str] | None) -> Iterator[pl.DataFrame]:
        if table in _OWN_TABLES:
            yield frame_of(list(self.each_row(table)), table, kept)
            return
        for chunk in self._details.chunks(table, signals, self.span):
            for (attempt,), rows in chunk.partition_by("attempt", as_dict=True).items():
                replaced = pl.col("step").is_in(list(self._replaced.get(attempt, ())))
                rows = rows.filter(~replaced, pl.col("step").is_between(self.span.start, self.span.stop - 1))
                yield conformed(rows.with_columns(revision=0), schema_of(table, kept))

    def _alerts(self) -> dict[int, list[Row]]:
        for attempt, rows in self._by_attempt.items():
            if attempt not in self._replayed:
                self._replayed[attempt] = replay(attempt, rows, self._details, self._settings)
        return self._replayed

    @cached_property
    def _settings(self) -> Settings:
        return load()


def _with_whole_counts(rows: list[Row]) -> Iterator[Row]:
    return (row | {"counts": whole_if_whole(row["counts"])} if "counts" in row else row for row in rows)


def _blank(table: str) -> Row:
    return dict.fromkeys(TABLES[table])


def _run_again(attempts: list[Attempt]) -> dict[int, set[int]]:
    replaced, later = {}, set[int]()
    for attempt in reversed(attempts):
        replaced[attempt.number] = later.intersection(attempt.steps)
        later.update(attempt.steps)
    return replaced


def _columns(names: list[str], attempts: list[Attempt]) -> dict[str, str]:
    """The column for each of the log's names. One of ours with another meaning there gets a prefix."""

    def is_a_date(name: str) -> bool:
        held = (values[name] for attempt in attempts for values in attempt.steps.values() if name in values)
        return next(held, 0) >= _EARLIEST

    usable = (name for name in names if column_of(name) != "time" or is_a_date(name))
    chosen = {name: column for column, name in best_names(usable).items() if column != "step"}
    taken = {"step", "time", "missing_ranks", *chosen.values()}
    return {
        name: chosen.get(name) or (f"log_{name}" if name in taken else name)
        for name in names
        if name != "revision"
    }


def _step_rows(attempt: Attempt, columns: dict[str, str], blank: Row) -> list[Row]:
    """Empties the attempt as it goes, so that a long log is not held twice."""
    flags = [name for name, column in TABLES["steps"].items() if column.kind == "bool"]
    rows = []
    for step in sorted(attempt.steps):
        row = blank.copy()
        values = attempt.steps.pop(step)
        values.pop("revision", None)
        row.update(zip(map(columns.__getitem__, values), values.values(), strict=True))
        row["attempt"], row["step"] = attempt.number, step
        for name in flags:
            if row[name] is not None:
                row[name] = bool(row[name])
        if row["time"] is not None and row["time"] > _LATEST:
            row["time"] /= 1000
        rows.append(row)
    return rows
