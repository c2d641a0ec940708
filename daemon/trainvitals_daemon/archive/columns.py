"""The tables' columns as data frame types, and the way between rows and frames."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import polars as pl

from trainvitals.protocol.catalogue import ROW_KEYS, TABLES
from trainvitals_daemon.archive import format
from trainvitals_daemon.merge.scalars import Row

Schema = dict[str, pl.DataType]
FLOATS = pl.List(pl.Float64)
# Where only `name` is known: its block, and that block's stack.
BLOCK_IN_NAME = r"^((.*?)\.\d+)(?:\.|$)"
_BY_KIND: Schema = {"list": pl.List(pl.Int64), "floats": FLOATS, "object": pl.String()}
# The lists that do not hold whole numbers. A router may report weights for counts.
_BY_NAME: Schema = {
    **dict.fromkeys(("symptoms", "sample_ids"), pl.List(pl.String)),
    "counts": FLOATS,
}
_LABELS = ("attempt", "step", "stack", "part", "revision")


def schema_of(table: str, columns: Collection[str] | None = None) -> Schema:
    """`partial` is a struct of the figures among `columns`. Any other object is JSON text."""
    flat = format.schema(table)
    wanted = [name for name in TABLES[table] if columns is None or name in columns]
    types = {
        name: flat.get(name) or _BY_NAME.get(name) or _BY_KIND[TABLES[table][name].kind] for name in wanted
    }
    if "partial" in types:
        labels = {*_LABELS, *ROW_KEYS[table], "partial"}
        figures = {name: kind for name, kind in types.items() if name not in labels}
        types["partial"] = pl.Struct(figures) if figures else pl.Struct({"revision": pl.Int64})
    return types


def with_numbers(row: Row, table: str) -> Row:
    """Turns the words that stand for non-finite numbers in JSON back into floats, in place."""
    declared = TABLES[table]
    for name, value in row.items():
        if type(value) in (str, list):
            if declared[name].kind in ("float", "floats") if name in declared else table == "steps":
                row[name] = _number(value)
        elif name == "partial" and type(value) is dict:
            with_numbers(value, table)
    return row


def frame_of(rows: Sequence[Row], table: str, columns: Collection[str] | None = None) -> pl.DataFrame:
    """What a script logged follows the declared columns of `steps`, as floats or lists of floats."""
    types = schema_of(table, columns)
    series = [_series(name, [row.get(name) for row in rows], kind) for name, kind in types.items()]
    for name in names_in(rows) if table == "steps" else ():
        if name not in TABLES[table] and (columns is None or name in columns):
            values = [row.get(name) for row in rows]
            if is_vector := any(type(value) is list for value in values):
                values = [value if value is None or type(value) is list else [value] for value in values]
            series.append(pl.Series(name, values, FLOATS if is_vector else pl.Float64, strict=False))
    return pl.DataFrame(series)


def names_in(rows: Iterable[Row]) -> dict[str, None]:
    return dict.fromkeys(name for shape in dict.fromkeys(map(tuple, rows)) for name in shape)


def common_schema(schemas: Iterable[Schema]) -> Schema:
    """A name that was logged both as a number and as a vector is a vector."""
    common: Schema = {}
    for schema in schemas:
        common |= {name: kind for name, kind in schema.items() if name not in common or kind == FLOATS}
    return common


def conformed(frame: pl.DataFrame, schema: Schema) -> pl.DataFrame:
    """With just these columns, empty where the frame lacks one."""

    def column(name: str, kind: pl.DataType) -> pl.Series:
        if name not in frame:
            return pl.Series(name, dtype=kind).extend_constant(None, len(frame))
        if kind == FLOATS and not frame[name].dtype.is_nested():
            return pl.Series(name, [None if it is None else [it] for it in frame[name]], kind)
        return frame[name].cast(kind)

    return pl.DataFrame([column(name, kind) for name, kind in schema.items()])


def joined(frames: Iterable[pl.DataFrame], schema: Schema | None = None) -> pl.DataFrame:
    """All the rows. `schema` gives the columns that are there even without any."""
    parts = [pl.DataFrame(schema=schema), *frames]
    common = common_schema(part.schema for part in parts)
    return pl.concat([conformed(part, common) for part in parts]) if common else parts[0]


def best_known(chunk: pl.DataFrame) -> pl.DataFrame:
    """Takes the figures of the ranks heard where the whole job's are unknown. `partial` then says where."""
    if "partial" not in chunk:
        return chunk.with_columns(partial=False)
    partial = pl.col("partial")
    figures = [name for name in chunk["partial"].struct.fields if name in chunk]
    return chunk.with_columns(
        *(pl.coalesce(name, partial.struct.field(name)) for name in figures), partial.is_not_null()
    )


def whole_if_whole(counts: list[float]) -> list[float] | list[int]:
    return list(map(int, counts)) if all(map(float.is_integer, counts)) else counts


def _series(name: str, values: list[Any], kind: pl.DataType) -> pl.Series:
    if name == "shares":
        values = [None if value is None else json.dumps(value) for value in values]
    elif name == "sample_ids":
        values = [value and list(map(str, value)) for value in values]
    return pl.Series(name, values, kind, strict=False)


def _number(value: Any) -> Any:
    if isinstance(value, list):
        return [_number(item) for item in value]
    return None if value is None else float(value)
