"""Writes one of a run's tables as CSV, JSONL, Parquet or a workbook, a piece at a time."""

import contextlib
import csv
import io
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.archive import format
from trainvitals_daemon.archive.columns import Schema, common_schema, conformed, names_in, schema_of
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.errors import UserError

SHEET_ROWS = 1 << 20
_SHEET_COLUMNS, _CELL_CHARACTERS = 1 << 14, (1 << 15) - 1
# A workbook rounds whole numbers beyond it.
_EXACT_IN_A_CELL = 1 << 53


def as_jsonl(run: Run, table: str) -> Iterator[bytes]:
    if table in format.CSV_TABLES:
        return (chunk.write_ndjson().encode() for chunk in run.chunks(table))
    return map(format.json_line, _uniform_rows(run, table)[1])


def as_csv(run: Run, table: str) -> Iterator[bytes]:
    """Text that a spreadsheet would run as a formula gets a leading quote."""
    if table in format.CSV_TABLES:
        quoted = (it.with_columns(format.quote_formulas(pl.col(pl.String))) for it in run.chunks(table))
        pieces = (chunk.write_csv(include_header=False).encode() for chunk in quoted)
        yield csv_line(TABLES[table]) + next(pieces, b"")
        yield from pieces
    else:
        columns, rows = _uniform_rows(run, table)
        yield csv_line(columns)
        yield from (csv_line(row[name] for name in columns) for row in rows)


def as_parquet(run: Run, table: str) -> Iterator[bytes]:
    with (
        spooled(run.chunks(table), schema_of(table)) as (schema, chunks),
        tempfile.TemporaryDirectory() as name,
    ):
        # Polars cannot append to a Parquet file, but it streams many into one.
        parts = [Path(name, "empty")]
        pl.DataFrame(schema=schema).write_parquet(parts[0])
        for number, chunk in enumerate(chunks):
            parts.append(Path(name, str(number)))
            chunk.write_parquet(parts[-1], compression="lz4")
        pl.scan_parquet(parts, glob=False).sink_parquet(whole := Path(name, "whole"))
        yield from _pieces(whole)


def as_xlsx(run: Run, table: str) -> Iterator[bytes]:
    """Text stays text. A table that is too long for one sheet goes on in the next."""
    import xlsxwriter

    columns, rows = _uniform_rows(run, table)
    if len(columns) > _SHEET_COLUMNS:
        raise UserError(f"{len(columns):,} columns are more than a sheet holds; export as csv or parquet")
    with tempfile.TemporaryDirectory() as name:
        options = {"constant_memory": True, "tmpdir": name, "use_zip64": True}
        with xlsxwriter.Workbook(path := Path(name, "book.xlsx"), options) as book:
            sheet, line = _new_sheet(book, table, columns), 0
            for row in rows:
                if (line := line + 1) == SHEET_ROWS:
                    sheet, line = _new_sheet(book, f"{table} {len(book.worksheets()) + 1}", columns), 1
                for at, column in enumerate(columns):
                    _write_cell(sheet, line, at, row[column], column)
        yield from _pieces(path)


@contextlib.contextmanager
def spooled(chunks: Iterable[pl.DataFrame], first: Schema) -> Iterator[tuple[Schema, Iterator[pl.DataFrame]]]:
    """The chunks again, all with the same columns. They wait on disk until the last has shown its own."""
    with tempfile.TemporaryDirectory() as name:
        schema, paths = first, list[Path]()
        for chunk in chunks:
            schema = common_schema([schema, chunk.schema])
            paths.append(Path(name, str(len(paths))))
            chunk.write_parquet(paths[-1], compression="lz4")
        yield schema, (conformed(pl.read_parquet(path, glob=False), schema) for path in paths)


def _uniform_rows(run: Run, table: str) -> tuple[list[str], Iterator[dict[str, Any]]]:
    """A script may begin to log a name at any step, so `steps` is read twice."""
    blank = dict.fromkeys(TABLES[table]) | (names_in(run.each_row(table)) if table == "steps" else {})
    return list(blank), (blank | row for row in run.each_row(table))


def _pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(1 << 20), b"")


def _new_sheet(book: Any, name: str, columns: list[str]) -> Any:
    sheet, bold = book.add_worksheet(name), book.add_format({"bold": True})
    sheet.freeze_panes(1, 2)
    for at, column in enumerate(columns):
        sheet.set_column(at, at, 36 if column in ("name", "layer", "message") else max(len(column) + 2, 11))
        sheet.write_string(0, at, column, bold)
    return sheet


def _write_cell(sheet: Any, line: int, at: int, value: Any, column: str) -> None:
    value = format.strict(value)
    if isinstance(value, bool):
        sheet.write_boolean(line, at, value)
    elif isinstance(value, float) or (isinstance(value, int) and abs(value) <= _EXACT_IN_A_CELL):
        sheet.write_number(line, at, value)
    elif value is not None:
        text = value if isinstance(value, str) else json.dumps(value)
        if len(text) > _CELL_CHARACTERS:
            raise UserError(f"a value of {column} is longer than a cell holds; export as parquet or jsonl")
        # XlsxWriter would pass this on as its own markup for rich text.
        sheet.write_string(line, at, f" {text}" if text.startswith("<r>") else text)


def csv_line(values: Iterable[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(map(_cell, values))
    return line.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return format.FORMULA.sub(r"'\1", value)
    if isinstance(value, list | bool | dict):
        return json.dumps(format.strict(value))
    return format.strict(value)
