"""Of the rows that several revisions and nodes wrote, the ones that count. docs/archive.md has the rules."""

import polars as pl

from trainvitals.protocol.catalogue import ROW_KEYS, TABLES
from trainvitals_daemon.archive import format

# The node's number and the segment's, which the reader adds to each row.
NODE, SEGMENT = "\0node", "\0segment"
# Each of their rows stands alone.
_NOT_SIGNALS = ("steps", "ranks", "alerts")
_CSV_KEYS = ("signal", "name", "rank", "micro_batch", "cycle")


def deciding_columns(table: str) -> list[str]:
    """Those that `latest` needs."""
    wholeness = ("sampled_fraction",) if table in format.CSV_TABLES else ("missing_ranks", "partial")
    return [
        "attempt",
        "step",
        *row_key(table),
        "revision",
        *(name for name in wholeness if name in TABLES[table]),
    ]


def latest(rows: pl.DataFrame, table: str) -> pl.DataFrame:
    """Of one attempt. The rows of a step stay in the order in which the model made them."""
    key = ["step", *row_key(table)]
    is_plain = rows["revision"].max() == 0 and rows.select(key).hash_rows().n_unique() == len(rows)
    if not is_plain:
        rows = rows.sort(NODE, SEGMENT, maintain_order=True)
        revision = pl.col("revision")
        # A signal's rows are replaced all together, since a late pipeline stage can change their names.
        if table in format.CSV_TABLES:
            rows = rows.filter(revision == revision.max().over(NODE, "step", "signal"))
        elif table not in _NOT_SIGNALS:
            rows = rows.filter(revision == revision.last().over(NODE, "step"))
        lacks = _lacks(table)
        if lacks is not None:
            rows = rows.filter(lacks == lacks.min().over(key))
        rows = rows.unique(key, keep="last", maintain_order=True)
    order = key if table in _NOT_SIGNALS else ["step"]
    if table in format.CSV_TABLES and (rows["signal"] != rows["signal"][0]).any():
        order = ["step", "signal"]
    return rows.drop(NODE, SEGMENT).sort(order, maintain_order=True)


def row_key(table: str) -> list[str]:
    """The columns that tell the rows of one step apart."""
    return [name for name in ROW_KEYS.get(table, _CSV_KEYS) if name in TABLES[table]]


def _lacks(table: str) -> pl.Expr | None:
    if table in format.CSV_TABLES:
        return pl.col("sampled_fraction").is_null()
    if "missing_ranks" in TABLES[table]:
        return pl.col("missing_ranks").list.len().fill_null(0)
    return pl.col("partial").is_not_null() if "partial" in TABLES[table] else None
