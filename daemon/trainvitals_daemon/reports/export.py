"""Writes one of a run's tables as CSV or JSONL."""

import csv
import io
import json
from collections.abc import Iterator
from typing import Any

import polars as pl

from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.archive import format
from trainvitals_daemon.archive.reader import Run


def as_jsonl(run: Run, table: str) -> Iterator[bytes]:
    if table in format.CSV_TABLES:
        return (chunk.write_ndjson().encode() for chunk in run.chunks(table))
    return map(format.json_line, run.rows(table))


def as_csv(run: Run, table: str) -> Iterator[bytes]:
    """Text that a spreadsheet would run as a formula gets a leading quote."""
    if table in format.CSV_TABLES:
        yield _csv_line(list(TABLES[table]))
        for chunk in run.chunks(table):
            yield (
                chunk.with_columns(format.quote_formulas(pl.col(pl.String)))
                .write_csv(include_header=False)
                .encode()
            )
    else:
        rows = run.rows(table)
        yield _csv_line(list(rows[0] if rows else TABLES[table]))
        yield from (_csv_line(list(row.values())) for row in rows)


def _csv_line(values: list[Any]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(map(_cell, values))
    return line.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return format.FORMULA.sub(r"'\1", value)
    if isinstance(value, list | bool | dict):
        return json.dumps(format.strict(value))
    return format.strict(value)
