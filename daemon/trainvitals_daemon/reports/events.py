"""Writes a table as a TensorBoard event file."""

import itertools
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.archive.revisions import row_key
from trainvitals_daemon.detectors.incidents import describe
from trainvitals_daemon.importers.event_files import event_record
from trainvitals_daemon.merge.scalars import Row

_NOT_FIGURES = (
    "attempt",
    "step",
    "time",
    "revision",
    "missing_ranks",
    "sample_ids",
    "shape",
    "differing_ranks",
)
_STRING = 7


def as_tensorboard(run: Run, table: str) -> Iterator[bytes]:
    """Numbers become scalars, histograms stay histograms, and incidents become text."""
    known = run.frame("steps", columns=["time"]).drop_nulls()
    times = {
        (attempt, step): time for attempt, step, time in known.select("attempt", "step", "time").iter_rows()
    }
    yield event_record(wall_time=min(times.values(), default=0), file_version="brain.Event:2")
    keys = row_key(table)
    for place, rows in itertools.groupby(run.each_row(table), itemgetter("attempt", "step")):
        if values := [value for row in rows for value in _values(table, keys, row)]:
            yield event_record(wall_time=times.get(place, 0), step=place[1], summary={"value": values})


def _values(table: str, keys: list[str], row: Row) -> Iterator[dict[str, Any]]:
    labels = (
        f"{key}{row[key]}" if type(row[key]) is int else row[key] for key in keys if row[key] is not None
    )
    path = [*([] if table in ("steps", "tensors") else [table]), *labels]
    if table == "alerts":
        text = {"dtype": _STRING, "string_val": [f"    {describe(row)}".encode()]}
        yield {"tag": _tag(*path), "tensor": text, "metadata": {"plugin_data": {"plugin_name": b"text"}}}
    elif table == "histograms":
        if row["counts"]:
            limits = np.linspace(row["low"], row["high"], len(row["counts"]) + 1)[1:]
            bins = {"bucket_limit": limits.tolist(), "bucket": row["counts"], "num": sum(row["counts"])}
            yield {"tag": _tag(*path), "histo": {"min": row["low"], "max": row["high"], **bins}}
    else:
        partial = (
            {f"partial_{name}": value for name, value in (row.get("partial") or {}).items()}
            if table != "steps"
            else {}
        )
        for name, value in (row | partial).items():
            if name not in _NOT_FIGURES and name not in keys:
                elements = enumerate(value) if isinstance(value, list) else [(None, value)]
                for at, number in elements:
                    if isinstance(number, int | float):
                        tag = _tag(*path, name) if at is None else _tag(*path, name, str(at))
                        yield {"tag": tag, "simple_value": float(number)}


def _tag(*parts: str) -> bytes:
    return "/".join(parts).encode()
