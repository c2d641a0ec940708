"""The one reader: a run folder, live or finished, as tables with each row's latest revision."""

import gzip
import math
import statistics
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from trainvitals.protocol.catalogue import ROW_KEYS, TABLES
from trainvitals_daemon.archive import format
from trainvitals_daemon.archive.format import Segment
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.merge.scalars import Row

# Each of their rows stands alone.
_NOT_SIGNALS = ("steps", "ranks", "alerts")
_LAST_ROWS = 5
_NUMERIC = ("float", "floats")


class Run:
    def __init__(self, folder: Path, all_attempts: bool = False) -> None:
        """Unless `all_attempts`, steps that a later attempt ran again are hidden."""
        self.folder = folder
        self._all_attempts = all_attempts
        try:
            self.name = format.read_run_file(folder).run or folder.name
        except OSError as error:
            runs = sorted(path.parent for path in folder.glob(f"*/{format.RUN_FILE}"))
            hint = f"; it holds {len(runs)}, such as {runs[-1]}" if runs else f" ({error.strerror})"
            raise UserError(f"{folder} is neither a run folder nor a log{hint}") from error

    def rows(self, table: str) -> list[Row]:
        """Of a JSONL table, all with the same columns. Non-finite numbers are floats again."""
        rows = self._steps if table == "steps" else self._latest(table)
        declared = TABLES[table]
        columns = {**dict.fromkeys(declared), **{name: None for row in rows for name in row}}
        numeric = [name for name in columns if name not in declared or declared[name].kind in _NUMERIC]

        def with_numbers(row: Row) -> Row:
            row = row | {name: _number(row[name]) for name in numeric if type(row.get(name)) in (str, list)}
            return (
                row | {"partial": with_numbers(row["partial"])} if type(row.get("partial")) is dict else row
            )

        return [
            columns | with_numbers(row)
            for row in rows
            if row["step"] not in self._hidden.get(row["attempt"], ())
        ]

    def chunks(self, table: str, signals: tuple[str, ...] = ()) -> Iterator[pl.DataFrame]:
        """A CSV table in order of attempt and step, about one segment per signal at a time."""
        folders = sorted(self.folder.glob(f"{format.NODES}/*/{table}/*"))
        segments = [
            segment
            if segment.first_step is not None
            else segment._replace(first_step=_first_step(segment, table))
            for folder in folders
            if not signals or folder.name in signals
            for segment in format.segments_in(folder)
        ]
        segments.sort(key=lambda segment: (segment.attempt, segment.first_step, segment.number))
        pending: list[pl.DataFrame] = []
        for segment, following in zip(segments, [*segments[1:], None], strict=False):
            node = pl.lit(segment.path.parents[2].name)
            rows = pl.concat([*pending, _read_csv(segment, table).with_columns(node=node)])
            continues = following is not None and following.attempt == segment.attempt
            settled = pl.col("step") < following.first_step if following and continues else pl.lit(True)
            pending = [rows.filter(~settled)]
            rows = rows.filter(settled, ~pl.col("step").is_in(list(self._hidden.get(segment.attempt, ()))))
            if len(rows):
                yield _latest_revisions(rows)

    @cached_property
    def _steps(self) -> list[Row]:
        return self._latest("steps")

    @cached_property
    def _hidden(self) -> dict[int, set[int]]:
        if self._all_attempts:
            return {}
        ran: dict[int, set[int]] = {}
        for row in self._steps:
            ran.setdefault(row["attempt"], set()).add(row["step"])
        first_skip = min((row["attempt"] for row in self._steps if row.get("skipped")), default=math.inf)
        # An optimizer does not count skipped steps, so after one its numbers lag behind ours.
        trusted_from = {
            record.attempt: record.numbered_from
            for record in format.read_attempts(self.folder)
            if record.step_source != "guess"
            and (record.step_source != "optimizer" or record.attempt <= first_skip)
        }
        hidden, later = {}, set[int]()
        for attempt in sorted(ran, reverse=True):
            hidden[attempt] = ran[attempt] & later
            later |= {step for step in ran[attempt] if step >= trusted_from.get(attempt, math.inf)}
        return hidden

    def _latest(self, table: str) -> list[Row]:
        """Where several nodes wrote a row, the one that lacks the fewest ranks."""
        latest: dict[tuple[Any, ...], Row] = {}
        for folder in sorted(self.folder.glob(f"{format.NODES}/*/{table}")):
            for key, row in _rows_of_node(folder, table).items():
                if key not in latest or _lacks(row) <= _lacks(latest[key]):
                    latest[key] = row
        # The rows of a step stay in the order in which the model made them.
        return [
            latest[key] for key in sorted(latest, key=lambda key: key if table in _NOT_SIGNALS else key[:2])
        ]


def end_losses(folder: Path, attempt: int) -> tuple[float, float] | None:
    """The loss with which an attempt began and ended, from only its first and last segments."""
    nodes = (format.segments_in(steps) for steps in sorted(folder.glob(f"{format.NODES}/*/steps")))
    segments = next(filter(None, ([it for it in node if it.attempt == attempt] for node in nodes)), None)
    try:
        first = _whole_lines(segments[0]).split(b"\n", 1)[:1] if segments else []
        last = (
            _whole_lines(segments[-1]).rsplit(b"\n", _LAST_ROWS + 1)[-_LAST_ROWS - 1 : -1] if segments else []
        )
        losses = [[float(msgspec.json.decode(line)["loss"]) for line in lines] for lines in (first, last)]
        return statistics.median(losses[0]), statistics.median(losses[1])
    except (UserError, ValueError, TypeError, KeyError):
        return None


def _rows_of_node(folder: Path, table: str) -> dict[tuple[Any, ...], Row]:
    rows: dict[tuple[Any, ...], Row] = {}
    revisions = {}
    for segment in format.segments_in(folder):
        try:
            for row in msgspec.json.Decoder(dict[str, Any]).decode_lines(_whole_lines(segment)):
                key = (row["attempt"], row["step"], *(row[name] for name in ROW_KEYS[table]))
                if key not in rows or _lacks(row) <= _lacks(rows[key]):
                    rows[key] = row
                revisions[key[:2]] = row["revision"]
        except (msgspec.DecodeError, KeyError) as error:
            raise UserError(f"{segment.path} is damaged: {error}") from error
    # A signal's rows are replaced all together, since a late pipeline stage can change their names.
    return {
        key: row
        for key, row in rows.items()
        if table in _NOT_SIGNALS or row["revision"] == revisions[key[:2]]
    }


def _lacks(row: Row) -> int:
    return len(row.get("missing_ranks") or ()) + (type(row.get("partial")) is dict)


def _number(value: Any) -> Any:
    return [_number(item) for item in value] if isinstance(value, list) else float(value)


def _whole_lines(segment: Segment) -> bytes:
    """A last line without its newline is still being written, or was torn."""
    try:
        try:
            data = segment.path.read_bytes()
        except FileNotFoundError:
            # It was compressed since it was listed.
            (segment,) = (
                other for other in format.segments_in(segment.path.parent) if other[:2] == segment[:2]
            )
            data = segment.path.read_bytes()
        if segment.path.suffix == ".gz":
            data = gzip.decompress(data)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"cannot read {segment.path}: {error}") from error
    return data[: data.rfind(b"\n") + 1]


def _read_csv(segment: Segment, table: str) -> pl.DataFrame:
    types = format.schema(table)
    data = _whole_lines(segment)
    try:
        rows = pl.read_csv(data, schema_overrides=types) if data else pl.DataFrame(schema=types)
        later = [pl.lit(None, types[name]).alias(name) for name in format.LATER_COLUMNS if name not in rows]
        rows = rows.with_columns(later).select(*types)
    except pl.exceptions.PolarsError as error:
        raise UserError(f"{segment.path} is damaged: {str(error).splitlines()[0]}") from error
    return rows.with_columns(format.unquote_formulas(pl.col(*format.NAME_COLUMNS)))


def _first_step(segment: Segment, table: str) -> int:
    return int(_read_csv(segment, table)["step"].to_numpy().min(initial=1 << 62))


def _latest_revisions(rows: pl.DataFrame) -> pl.DataFrame:
    """A revision replaces all of a node's rows of a step and signal. Between nodes, a whole row wins."""
    key = [
        name for name in ("step", "rank", "micro_batch", "signal", "name", "cycle") if name in rows.columns
    ]
    is_whole = pl.col("sampled_fraction").is_not_null()
    return (
        rows.filter(pl.col("revision") == pl.col("revision").max().over("node", "step", "signal"))
        .filter(is_whole | ~is_whole.any().over(key))
        .unique(key, keep="last", maintain_order=True)
        .drop("node")
        .sort("step", "signal", maintain_order=True)
    )
