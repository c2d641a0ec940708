"""The one reader: a run folder, live or finished, as tables with each row's latest revision."""

import copy
import logging
import math
import statistics
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec
import polars as pl

from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.archive import format, revisions
from trainvitals_daemon.archive.columns import joined, names_in, schema_of
from trainvitals_daemon.archive.format import Segment
from trainvitals_daemon.archive.parsing import LINE, decode_row, read_segment, whole_lines
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.text import printable

_log = logging.getLogger(__name__)
ALL_STEPS = range(-(1 << 62), 1 << 62)
_LAST_ROWS = 5
_RECENT_BYTES = 2 << 20


class Run:
    """The tables of a run. In a frame, null is unknown, and NaN is a NaN that the job produced."""

    span = ALL_STEPS
    # Told the table and, if known, the first step of each file that is read.
    on_segment: Callable[[str, int | None], None] | None = None
    _last_bytes: int | None = None
    _kept_rows: pl.Expr | None = None

    def __init__(self, folder: Path, all_attempts: bool = False) -> None:
        """Unless `all_attempts`, steps that a later attempt ran again are hidden."""
        self.folder = folder
        self._all_attempts = all_attempts
        try:
            self.name = format.read_run_file(folder).run or folder.name
        except OSError as error:
            if runs := runs_in(folder):
                hint = f"it holds {len(runs)}, such as {runs[-1]}"
                raise UserError(f"{folder} is not a run folder; {hint}") from error
            raise UserError(f"{folder} is neither a run folder nor a log ({error.strerror})") from error

    def between(self, first: int, last: int) -> Self:
        """The run within these steps, both included. Files that lie outside them are not read."""
        part = copy.copy(self)
        part.span = range(max(first, self.span.start), min(last + 1, self.span.stop))
        return part

    def whole(self) -> Self:
        """Undoes `between`."""
        part = copy.copy(self)
        part.span = ALL_STEPS
        return part

    def latest_course(self) -> Self:
        """Without what earlier attempts did from the step at which a later one began."""
        steps = self.whole().frame("steps", columns=())
        starts = steps.group_by("attempt").agg(pl.min("step")).sort("attempt").rows()
        given_up = [(pl.col("attempt") < attempt) & (pl.col("step") >= start) for attempt, start in starts]
        part = copy.copy(self)
        if len(starts) > 1:
            part._kept_rows = ~pl.any_horizontal(given_up)
            if count := len(steps) - len(steps.filter(part._kept_rows)):
                words = "%s: attempt %d began at step %d, so %d steps of earlier attempts are left out"
                _log.warning(words, printable(self.name), *starts[-1], count)
        return part

    def recent(self) -> Self:
        """The latest attempt's incidents and its last rows of each table, at a cost that does not grow."""
        part = copy.copy(self)
        part._last_bytes, part._all_attempts = _RECENT_BYTES, True
        return part

    def signals(self, table: str = "tensors") -> list[str]:
        """Those that have rows in a table that is kept by signal."""
        return sorted({segment.path.parent.name for segment in self._segments(table, ())})

    def frame(
        self, table: str, signals: tuple[str, ...] = (), columns: Collection[str] | None = None
    ) -> pl.DataFrame:
        """All of `chunks` at once, and so all in memory."""
        return joined(self.chunks(table, signals, columns), schema_of(table, self._kept(table, columns)))

    def chunks(
        self, table: str, signals: tuple[str, ...] = (), columns: Collection[str] | None = None
    ) -> Iterator[pl.DataFrame]:
        """A table in order of attempt and step, about one segment per signal at a time.

        `columns` come with `attempt` and `step`. The rows of a step are never split.
        """
        kept = self._kept(table, columns)
        for chunk in self._visible(table, signals, kept):
            if signals and "signal" in chunk and table not in format.CSV_TABLES:
                chunk = chunk.filter(pl.col("signal").is_in(signals))
            if self._kept_rows is not None:
                chunk = chunk.filter(self._kept_rows)
            if len(chunk):
                yield chunk.drop(pl.selectors.by_name(set(chunk.columns) - kept)) if kept else chunk

    def each_row(self, table: str) -> Iterator[Row]:
        """As they were written, with at least the declared columns. Non-finite numbers are floats again."""
        blank = dict.fromkeys(TABLES[table])
        if table in format.CSV_TABLES:
            return (row for chunk in self.chunks(table) for row in chunk.iter_rows(named=True))
        lines = (line for chunk in self.chunks(table, columns=[LINE]) for line in chunk[LINE])
        return (blank | decode_row(line, table) for line in lines)

    def rows(self, table: str) -> list[Row]:
        """All of `each_row`, all with the same columns."""
        rows = list(self.each_row(table))
        columns = names_in(rows)
        return [row if list(row) == list(columns) else columns | row for row in rows]

    def _kept(self, table: str, columns: Collection[str] | None) -> set[str] | None:
        if table not in TABLES:
            raise UserError(f"there is no table {table!r}; choose from {', '.join(TABLES)}")
        return None if columns is None else {"attempt", "step", *columns}

    def _visible(self, table: str, signals: tuple[str, ...], kept: set[str] | None) -> Iterator[pl.DataFrame]:
        span = self.span
        if table == "alerts":
            # An incident that began earlier may reach into the steps.
            span, kept = range(ALL_STEPS.start, span.stop), kept and {*kept, "end_step"}
        for chunk in self._settled(table, signals, kept, span):
            hidden = self._hidden.get(chunk["attempt"][0])
            if table == "alerts":
                chunk = chunk.filter(pl.col("end_step").fill_null(span.stop) >= self.span.start)
            yield chunk if hidden is None else chunk.join(hidden, "step", "anti", maintain_order="left")

    def _settled(
        self, table: str, signals: tuple[str, ...], kept: set[str] | None, span: range
    ) -> Iterator[pl.DataFrame]:
        """A step's rows are held back until no segment that is still unread can revise them."""
        wanted = kept and {*kept, *revisions.deciding_columns(table)}
        last_bytes = None if table == "alerts" else self._last_bytes
        listed = [it for it in self._segments(table, signals) if _may_overlap(it, span)]
        nodes = {node: number for number, node in enumerate(sorted({_node(it, table) for it in listed}))}
        # Finding where an open segment begins is not worth while if all fit in memory anyway.
        fits = len(listed) == 1 or last_bytes is not None
        placed = sorted(
            (it._replace(first_step=ALL_STEPS.start if fits else _first_step(it, table)) for it in listed),
            key=lambda segment: (segment.attempt, segment.first_step, segment.number),
        )
        pending: list[pl.DataFrame] = []
        for segment, following in zip(placed, [*placed[1:], None], strict=False):
            if self.on_segment:
                self.on_segment(table, None if fits else segment.first_step)
            rows = read_segment(segment, table, wanted, last_bytes).with_columns(
                pl.lit(nodes[_node(segment, table)]).alias(revisions.NODE),
                pl.lit(segment.number).alias(revisions.SEGMENT),
            )
            rows = joined([*pending, rows.filter(pl.col("step").is_between(span.start, span.stop - 1))])
            continues = following is not None and following.attempt == segment.attempt
            settled = pl.col("step") < following.first_step if following and continues else pl.lit(True)
            pending = [rows.filter(~settled)] if continues else []
            if len(rows := rows.filter(settled)):
                yield revisions.latest(rows, table)

    def _segments(self, table: str, signals: tuple[str, ...]) -> list[Segment]:
        ran = {
            node: {segment.attempt for segment in format.segments_in(node / "steps")}
            for node in _folders(self.folder / format.NODES)
        }
        merged = {attempt for node in ran if not format.is_forwarder(node) for attempt in ran[node]}
        newest = max((attempt for attempts in ran.values() for attempt in attempts), default=0)
        segments = []
        for node in ran:
            folders = [node / table]
            if table in format.CSV_TABLES:
                folders = [it for it in _folders(node / table) if not signals or it.name in signals]
            for folder in folders:
                found = format.segments_in(folder)
                if format.is_forwarder(node):
                    found = [segment for segment in found if segment.attempt not in merged]
                if self._last_bytes is not None:
                    found = [it for it in found if it.attempt == newest]
                    found = found if table == "alerts" else _last_of(found, self._last_bytes)
                segments += found
        return segments

    @cached_property
    def _hidden(self) -> dict[int, pl.DataFrame]:
        """By attempt, the steps that a later one ran again."""
        if self._all_attempts or len({segment.attempt for segment in self._segments("steps", ())}) < 2:
            return {}
        steps = joined(self._settled("steps", (), {"skipped"}, ALL_STEPS), schema_of("steps", ["attempt"]))
        if not len(steps):
            return {}
        first_skip = min(steps.filter("skipped")["attempt"].unique(), default=math.inf)
        # An optimizer does not count skipped steps, so after one its numbers lag behind ours.
        trusted_from = {
            record.attempt: record.numbered_from
            for record in format.read_attempts(self.folder)
            if record.step_source != "guess"
            and (record.step_source != "optimizer" or record.attempt <= first_skip)
        }
        hidden, later = {}, steps.select("step").clear()
        for attempt in steps["attempt"].unique().sort(descending=True):
            ran = steps.filter(attempt=attempt).select("step")
            hidden[attempt] = ran.join(later, "step", "semi")
            if attempt in trusted_from:
                later = pl.concat([later, ran.filter(pl.col("step") >= trusted_from[attempt])])
        return hidden


def runs_in(archive: Path) -> list[Path]:
    return [folder for folder in _folders(archive) if (folder / format.RUN_FILE).is_file()]


def last_change(folder: Path) -> float:
    """When a step or an incident was last written to a run, or anything to a log."""
    if not (folder / format.RUN_FILE).exists():
        return max(map(_modified, [folder, *folder.rglob("*")]))
    nodes = _folders(folder / format.NODES)
    segments = (
        it for node in nodes for name in ("steps", "alerts") for it in format.segments_in(node / name)
    )
    return max(map(_modified, [folder / format.RUN_FILE, *(segment.path for segment in segments)]))


def end_losses(folder: Path, attempt: int) -> tuple[float, float] | None:
    """The loss with which an attempt began and ended, from only its first and last segments."""
    folders = sorted(_folders(folder / format.NODES), key=format.is_forwarder)
    nodes = (format.segments_in(node / "steps") for node in folders)
    segments = next(filter(None, ([it for it in node if it.attempt == attempt] for node in nodes)), None)
    try:
        first = whole_lines(segments[0]).split(b"\n", 1)[:1] if segments else []
        last = (
            whole_lines(segments[-1]).rsplit(b"\n", _LAST_ROWS + 1)[-_LAST_ROWS - 1 : -1] if segments else []
        )
        losses = [[float(msgspec.json.decode(line)["loss"]) for line in lines] for lines in (first, last)]
        return statistics.median(losses[0]), statistics.median(losses[1])
    except (UserError, ValueError, TypeError, KeyError):
        return None


def _folders(parent: Path) -> list[Path]:
    """Hidden ones hold a daemon's own state."""
    return sorted(path for path in parent.glob("[!.]*") if path.is_dir())


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0.0


def _last_of(segments: list[Segment], wanted_bytes: int) -> list[Segment]:
    """A segment that has only just begun does not have enough."""
    try:
        return (
            segments[-1:] if segments and segments[-1].path.stat().st_size > wanted_bytes else segments[-2:]
        )
    except FileNotFoundError:
        return segments[-2:]


def _node(segment: Segment, table: str) -> Path:
    return segment.path.parents[1 + (table in format.CSV_TABLES)]


def _may_overlap(segment: Segment, span: range) -> bool:
    first, last = segment.first_step, segment.last_step
    return first is None or last is None or (first < span.stop and last >= span.start)


def _first_step(segment: Segment, table: str) -> int:
    if segment.first_step is not None:
        return segment.first_step
    return int(read_segment(segment, table, ["step"])["step"].to_numpy().min(initial=ALL_STEPS.stop))
