"""Writes one attempt's rows into this node's folder of its run."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
import polars as pl

from trainvitals.protocol import summary
from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.archive import format
from trainvitals_daemon.archive.segments import SegmentWriter
from trainvitals_daemon.merge.index import PER_RANK_SIGNAL
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.tensors import Tensors

# Eight significant digits: all that a float32 sum holds.
_DECIMALS = 7


class AttemptWriter:
    def __init__(
        self,
        node_folder: Path | None,
        attempt: int,
        compressor: Executor,
        on_error: Callable[[OSError], None],
    ) -> None:
        self._folder, self._attempt = node_folder, attempt
        self._compressor = compressor
        self._on_error = on_error
        self._segments: dict[tuple[str, ...], SegmentWriter] = {}
        self._labels = pl.DataFrame()
        self._labels_version: object = None

    def write_rows(self, table: str, step: int, rows: Iterable[Row]) -> None:
        key = {"attempt": self._attempt, "step": step}
        self._append((table,), step, b"".join(format.json_line(key | row | key) for row in rows))

    def write_tensors(self, step: int, revision: int, tensors: Tensors) -> None:
        """A tensor that is not whole gets an empty row, and what was heard goes to `partial_tensors`."""
        self._write_records("tensors", step, revision, tensors, tensors.known)
        partial = tensors.where(~tensors.known & ~np.isnan(tensors.records[:, summary.COUNT]))
        self._write_records("partial_tensors", step, revision, partial, ~partial.known)

    def write_micro_batches(self, step: int, revision: int, tensors: Tensors) -> None:
        self._write_records("micro_batches", step, revision, tensors, tensors.known)

    def _write_records(
        self, table: str, step: int, revision: int, tensors: Tensors, shown: summary.Mask
    ) -> None:
        if not len(shown):
            return
        figures = {
            name: np.where(shown & np.isfinite(it), it, np.nan) for name, it in tensors.statistics().items()
        }
        frame = self._labels_of(tensors)[tensors.ids].hstack(pl.DataFrame(figures, nan_to_null=True))
        frame = frame.with_columns(
            pl.col("count", "zeros", "nonfinite").cast(pl.Int64, strict=False),
            attempt=pl.lit(self._attempt),
            step=pl.lit(step),
            revision=pl.lit(revision),
        )
        for (signal,), rows in frame.partition_by("signal", as_dict=True).items():
            target = PER_RANK_SIGNAL if signal == PER_RANK_SIGNAL else table
            text = rows[list(TABLES[target])].write_csv(
                include_header=False, float_scientific=True, float_precision=_DECIMALS
            )
            self._append((target, str(signal)), step, text.encode())

    def _labels_of(self, tensors: Tensors) -> pl.DataFrame:
        index = tensors.index
        if self._labels_version != index.version:
            rows = [
                (
                    key.signal,
                    index.name(tensor),
                    None if key.cycle < 0 else key.cycle,
                    key.rank,
                    index.shown(key.stage, key.layer) or None,
                    key.position.stack or None,
                    key.position.part or None,
                    key.micro_batch,
                )
                for tensor, key in enumerate(index.keys)
            ]
            types = format.schema(PER_RANK_SIGNAL) | format.schema("micro_batches")
            columns = {
                name: types[name]
                for name in ("signal", "name", "cycle", "rank", "layer", "stack", "part", "micro_batch")
            }
            self._labels = pl.DataFrame(rows, columns, orient="row").with_columns(
                format.quote_formulas(pl.col(*format.NAME_COLUMNS))
            )
            self._labels_version = index.version
        return self._labels

    def _append(self, key: tuple[str, ...], step: int, lines: bytes) -> None:
        if self._folder is None:
            self._on_error(OSError("a run was given no folder when it began"))
            return
        if key not in self._segments:
            is_csv = key[0] in format.CSV_TABLES
            suffix, header = (
                (".csv", ",".join(TABLES[key[0]]).encode() + b"\n") if is_csv else (".jsonl", b"")
            )
            self._segments[key] = SegmentWriter(
                self._folder.joinpath(*key), self._attempt, suffix, header, self._compressor
            )
        try:
            self._segments[key].append(lines, step)
        except OSError as error:
            self._on_error(error)
