"""Writes the module-diag and expert-freq layouts, which name a layer by its stack's letter and its depth."""

import itertools
import logging
import re
from collections.abc import Iterator
from operator import itemgetter

import polars as pl

from trainvitals_daemon.archive import format
from trainvitals_daemon.archive.columns import joined, schema_of, whole_if_whole
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.charts.grids import natural_order
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.importers.module_diag import COLLAPSE, LAYER_MEANS, RESIDUAL
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.reports.export import csv_line, spooled

_log = logging.getLogger(__name__)
_LETTER = re.compile(r"(?:^|[._/])([HL])(?:[._/]|$)")
_STEP = ["attempt", "step"]
_LABELS = ["name", "stack", "part", "cycle"]
_STEPS_AT_ONCE = 10_000
# Each table that is read, with the layout's word for each of its columns.
_SOURCES = {
    "tensors": RESIDUAL,
    "groups": {"grad_norm": "grad_norm"},
    "stacks": LAYER_MEANS,
    "collapse": COLLAPSE,
}


class _Names:
    """The layout's names for the stacks and layers that some table has."""

    def __init__(self, labels: pl.DataFrame) -> None:
        stacks = labels["stack"].drop_nulls().unique(maintain_order=True).to_list()
        self.letters: dict[str, str] = {}
        # Those that are named for a letter get it first.
        for stack in sorted(stacks, key=lambda stack: not _LETTER.search(stack)):
            wanted = [*_LETTER.findall(stack), "H", "L"]
            if letter := next((it for it in wanted if it not in self.letters.values()), None):
                self.letters[stack] = letter
            else:
                _log.warning("the layout has only the stacks H and L, so %s was left out", stack)
        self._depths = {}
        for stack in self.letters:
            names = labels.filter(stack=stack)["name"].drop_nulls()
            blocks = sorted({_block(name, stack) for name in names}, key=natural_order)
            numbers = [int(found[0]) if (found := re.search(r"\d+$", block)) else None for block in blocks]
            # Pipeline stages may each count their blocks from 0.
            is_numbered = None not in numbers and len(set(numbers)) == len(blocks)
            self._depths[stack] = dict(
                zip(blocks, numbers if is_numbered else itertools.count(), strict=False)
            )
        self._looping = set(labels.drop_nulls("cycle")["stack"])

    def layer(self, name: str, stack: str) -> str:
        return f"{self.letters[stack]}/L{self._depths[stack][_block(name, stack)]:02}"

    def cycle(self, row: Row, is_always_named: bool) -> str | None:
        """Empty for a row that pools the calls, and None if the layout has no place for one."""
        if row["cycle"] is None and (not is_always_named or row["stack"] in self._looping):
            return None if is_always_named else ""
        return f"c{self.letters[row['stack']]}{row['cycle'] or 0:02}"


def as_module_diag(run: Run, table: str) -> Iterator[bytes]:
    """A row for each step, whatever the table asked for."""
    labels = {name: _labels(run, name) for name in _SOURCES}
    names = _Names(joined(labels.values()))
    prefixes = {name: _prefixes(name, rows, names) for name, rows in labels.items()}
    steps = run.frame("steps", columns=[])["step"].unique().sort()
    stretches = (steps.slice(at, _STEPS_AT_ONCE) for at in range(0, len(steps), _STEPS_AT_ONCE))
    windows = (run.between(stretch[0], stretch[-1]) for stretch in stretches)
    with spooled((_wide(window, prefixes) for window in windows), {"step": pl.Int64()}) as (schema, chunks):
        yield csv_line(schema)
        yield from (chunk.write_csv(include_header=False).encode() for chunk in chunks)


def as_expert_freq(run: Run, table: str) -> Iterator[bytes]:
    labels = _labels(run, "experts")
    if not len(labels):
        raise UserError(f"{run.folder} has no counts of experts")
    names = _Names(labels)
    chunks = run.chunks("experts", columns=[*_LABELS, "counts"])
    rows = (row for chunk in chunks for row in chunk.drop_nulls("counts").iter_rows(named=True))
    for (_, step), of_step in itertools.groupby(rows, itemgetter(*_STEP)):
        layers: dict[str, dict[str, list[float] | list[int]]] = {}
        for row in of_step:
            if row["stack"] in names.letters and (cycle := names.cycle(row, is_always_named=True)):
                layer = names.layer(row["name"], row["stack"])
                # A block's second router must not take the place of its first.
                layer += "" if row["part"] in (None, "moe") else f"/{row['part']}"
                layers.setdefault(layer, {})[cycle] = whole_if_whole(row["counts"])
        if sizes := [len(counts) for cycles in layers.values() for counts in cycles.values()]:
            yield format.json_line({"step": step, "n_experts": max(sizes), "layers": layers})


def _block(name: str, stack: str) -> str:
    """The name up to the element after the stack's own."""
    found = re.match(rf"(?:stage\d+/)?{re.escape(stack)}[./][^./]+", name)
    return found[0] if found else name.rpartition(".")[0] or name


def _chunks(run: Run, table: str, columns: list[str]) -> Iterator[pl.DataFrame]:
    """With all of the labels, also those that the table does not have."""
    for chunk in run.chunks(table, ("residual",) if table == "tensors" else (), columns):
        absent = {"name": pl.lit(None, pl.String), "cycle": pl.lit(None, pl.Int64)}
        yield chunk.with_columns(**{name: blank for name, blank in absent.items() if name not in chunk})


def _labels(run: Run, table: str) -> pl.DataFrame:
    found = (chunk.select(_LABELS).unique(maintain_order=True) for chunk in _chunks(run, table, _LABELS))
    types = schema_of("experts", _LABELS)
    return joined(found, types).unique(maintain_order=True)


def _prefixes(table: str, labels: pl.DataFrame, names: _Names) -> pl.DataFrame:
    def prefix(row: Row) -> str | None:
        if row["stack"] not in names.letters or row["part"] is None:
            return None
        cycle = names.cycle(row, is_always_named=table == "collapse")
        place = names.letters[row["stack"]] if table == "stacks" else names.layer(row["name"], row["stack"])
        return None if cycle is None else "/".join(filter(None, (place, row["part"], cycle)))

    prefixes = pl.Series("prefix", list(map(prefix, labels.iter_rows(named=True))), pl.String)
    return labels.with_columns(prefixes).drop_nulls("prefix")


def _wide(run: Run, prefixes: dict[str, pl.DataFrame]) -> pl.DataFrame:
    steps = joined(chunk.select(pl.selectors.numeric()) for chunk in run.chunks("steps"))
    wide = steps.select(name for name in steps.columns if steps[name].count() and name != "revision")
    for table, words in _SOURCES.items():
        rows = joined(
            chunk.join(prefixes[table], _LABELS, nulls_equal=True, maintain_order="left").drop(_LABELS)
            for chunk in _chunks(run, table, [*_LABELS, *words.values()])
        )
        for word, column in words.items() if len(rows) else ():
            cells = rows.select(*_STEP, pl.col("prefix") + f"/{word}", column).drop_nulls()
            if len(cells):
                spread = cells.pivot("prefix", index=_STEP, values=column, aggregate_function="first")
                wide = wide.join(spread, _STEP, "left", maintain_order="left")
    return wide
