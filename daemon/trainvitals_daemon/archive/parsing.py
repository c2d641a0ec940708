"""One segment's bytes, and its rows as a data frame."""

import gzip
import zlib
from collections.abc import Collection
from typing import Any

import msgspec
import polars as pl

from trainvitals_daemon.archive import format
from trainvitals_daemon.archive.columns import conformed, frame_of, schema_of, with_numbers
from trainvitals_daemon.archive.format import Segment
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.merge.scalars import Row

# Asked for among the columns of a JSONL table: each row's own bytes.
LINE = "\0line"
_DECODER = msgspec.json.Decoder(dict[str, Any])
_GZIP = b"\x1f\x8b"


def whole_lines(segment: Segment) -> bytes:
    """A last line without its newline is still being written, or was torn."""
    data = _stored(segment)
    if segment.path.suffix == ".gz" or data.startswith(_GZIP):
        try:
            data = gzip.decompress(data)
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"cannot read {segment.path}: {error}") from error
    return data[: data.rfind(b"\n") + 1]


def decode_row(line: bytes, table: str) -> Row:
    return with_numbers(_DECODER.decode(line), table)


def read_segment(
    segment: Segment, table: str, columns: Collection[str] | None, last_bytes: int | None = None
) -> pl.DataFrame:
    """With `last_bytes`, only the steps that lie wholly within that many at its end."""
    is_csv, is_cut = table in format.CSV_TABLES, False
    # A closed segment has no torn line, and Polars inflates it faster than Python does.
    is_closed = is_csv and segment.path.suffix == ".gz" and last_bytes is None
    data = _stored(segment) if is_closed else whole_lines(segment)
    if last_bytes is not None and (start := data.rfind(b"\n", 0, max(len(data) - last_bytes, 0)) + 1):
        header = data[: data.find(b"\n") + 1] if is_csv else b""
        data, is_cut = header + data[start:], start > len(header)
    try:
        rows = (_csv if is_csv else _json_lines)(data, table, columns)
    except (pl.exceptions.PolarsError, msgspec.DecodeError, zlib.error, OSError, ValueError) as error:
        raise UserError(f"{segment.path} is damaged: {str(error).splitlines()[0]}") from error
    if any(rows[name].has_nulls() for name in ("attempt", "step", "revision") if name in rows):
        raise UserError(f"{segment.path} is damaged: a row lacks its attempt, step or revision")
    return rows.filter(pl.col("step") > pl.col("step").first()) if is_cut else rows


def _stored(segment: Segment) -> bytes:
    try:
        try:
            return segment.path.read_bytes()
        except FileNotFoundError:
            # It was compressed since it was listed.
            (closed,) = (it for it in format.segments_in(segment.path.parent) if it[:2] == segment[:2])
            return closed.path.read_bytes()
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {segment.path}: {error}") from error


def _csv(data: bytes, table: str, columns: Collection[str] | None) -> pl.DataFrame:
    types = schema_of(table, columns)
    if not data:
        return pl.DataFrame(schema=types)
    start = zlib.decompressobj(wbits=31).decompress(data[:4096]) if data.startswith(_GZIP) else data[:4096]
    header = start.partition(b"\n")[0].decode().strip().split(",")
    present = [name for name in types if name in header or name not in format.LATER_COLUMNS]
    rows = pl.read_csv(
        data, columns=present, schema_overrides={name: types[name] for name in present}, infer_schema=False
    )
    names = (pl.col(name) for name in format.NAME_COLUMNS if name in types)
    return conformed(rows, types).with_columns(map(format.unquote_formulas, names))


def _json_lines(data: bytes, table: str, columns: Collection[str] | None) -> pl.DataFrame:
    has_words = b'"NaN"' in data or b'Infinity"' in data
    # Polars takes neither a word for a number, nor columns and objects that no schema names.
    if has_words or table in ("steps", "alerts") or not data.strip():
        rows = _DECODER.decode_lines(data)
        frame = frame_of([with_numbers(row, table) for row in rows] if has_words else rows, table, columns)
    else:
        frame = pl.read_ndjson(data, schema=schema_of(table, columns))
    if columns is not None and LINE in columns:
        return frame.with_columns(pl.Series(LINE, list(filter(bytes.strip, data.split(b"\n"))), pl.Binary))
    return frame
