"""Decides when a merged step goes to the archive, and with how much detail."""

from collections import deque
from dataclasses import dataclass

from trainvitals_daemon.archive.tail import Extent, Novelty
from trainvitals_daemon.archive.writer import AttemptWriter
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.merge.window import Window

# What a script logs just after its optimizer step should not cost every step a second row.
_HOLD_SECONDS = 2.0
STEPS_AROUND_INCIDENT = 5
# An incident that never ends must not turn every later step into per-tensor rows.
MAX_DETAILED_STEPS = 100
_MAX_RANGES = 64
_MAX_MISSING_LISTED = 1024
_MAX_REMEMBERED = 1 << 16


@dataclass(slots=True)
class _Written:
    revision: int = -1
    is_whole: bool = False
    # Which ranks and frames its per-tensor rows were made from; None if it has none.
    detail: int | None = None
    experts: int | None = None


class Recorder:
    def __init__(self, writer: AttemptWriter, tail: dict[int, tuple[int, Extent]], forwards: bool) -> None:
        """`tail` is what an earlier daemon wrote. One that `forwards` keeps only `steps` and `ranks`."""
        self._writer, self._tail, self._forwards = writer, tail, forwards
        self._held: dict[int, tuple[MergedStep, float]] = {}
        self._written: dict[int, _Written] = {
            step: _Written(revision, not extent.missing_ranks)
            for step, (revision, extent) in sorted(tail.items())
        }
        self._recent = Window()
        self._detailed: deque[range] = deque(maxlen=_MAX_RANGES)
        self._newest = -1

    def compare(self, merged: MergedStep) -> Novelty:
        """With what an earlier daemon wrote of the step."""
        if merged.step not in self._tail:
            return "new"
        novelty = Extent.of(self._row(merged)).against(self._tail[merged.step][1])
        if novelty == "new":
            del self._tail[merged.step]
        return novelty

    def has_written(self, step: int) -> bool:
        return step in self._written

    def is_whole(self, step: int) -> bool:
        return step in self._written and self._written[step].is_whole

    def add(self, merged: MergedStep, now: float) -> None:
        self._held[merged.step] = merged, self._held.get(merged.step, (merged, now))[1]
        self._newest = max(self._newest, merged.step)
        self._recent.add(merged)

    def keep_detail(self, first_step: int, last_step: int) -> None:
        """For an incident's abnormal steps so far."""
        last_step = min(last_step, first_step + MAX_DETAILED_STEPS)
        self.keep_steps(range(first_step - STEPS_AROUND_INCIDENT, last_step + STEPS_AROUND_INCIDENT + 1))

    def write_alert(self, row: Row) -> None:
        self._writer.write_rows("alerts", row["step"], [row])

    def keep_steps(self, steps: range) -> None:
        if steps and steps not in self._detailed:
            # A growing incident's range takes the place of its earlier one.
            self._detailed = deque(
                (it for it in self._detailed if it.start != steps.start or it.stop > steps.stop), _MAX_RANGES
            )
            self._detailed.append(steps)
            for step, merged in sorted(self._recent.items()):
                if step in steps and step not in self._held:
                    self._write_detail(merged)

    def holds(self, step: int) -> bool:
        return step in self._held

    def flush(self, now: float, force: bool = False) -> None:
        for step, (merged, since) in sorted(self._held.items()):
            if force or step < self._newest or now - since >= _HOLD_SECONDS:
                del self._held[step]
                written = self._written.setdefault(step, _Written())
                written.revision, written.is_whole = written.revision + 1, not merged.row["missing_ranks"]
                # Detail first, so that a live reader who sees the step can rely on its tensors.
                wanted = merged.is_periodic or any(step in steps for steps in self._detailed)
                if wanted or written.detail is not None:
                    self._write_detail(merged)
                if (
                    merged.table("experts")
                    and not self._forwards
                    and written.experts != (sources := _sources(merged))
                ):
                    written.experts = sources
                    self._write_table(merged, "experts", written.revision)
                self._writer.write_rows("steps", step, [self._row(merged) | {"revision": written.revision}])
                if len(self._written) > _MAX_REMEMBERED:
                    self._written = dict(list(self._written.items())[_MAX_REMEMBERED // 2 :])

    def _write_detail(self, merged: MergedStep) -> None:
        written = self._written.setdefault(merged.step, _Written(0))
        if written.detail != (sources := _sources(merged)):
            written.detail = sources
            if not self._forwards:
                self._write_signals(merged, written.revision)
            rows = (rank.row() | {"revision": written.revision} for rank in merged.ranks)
            self._writer.write_rows("ranks", merged.step, rows)

    def _write_signals(self, merged: MergedStep, revision: int) -> None:
        if merged.tensors is not None:
            self._writer.write_tensors(merged.step, revision, merged.tensors)
        if merged.unpooled is not None:
            self._writer.write_micro_batches(merged.step, revision, merged.unpooled)
        for table in {*merged.tables.copy(), *merged.recipes} - {"experts"}:
            self._write_table(merged, table, revision)

    def _row(self, merged: MergedStep) -> Row:
        """On a node of a large job, the list of all other ranks would be most of the archive."""
        if not self._forwards:
            return merged.row
        return merged.row | {"missing_ranks": merged.row["missing_ranks"][:_MAX_MISSING_LISTED]}

    def _write_table(self, merged: MergedStep, table: str, revision: int) -> None:
        if rows := merged.table(table):
            self._writer.write_rows(table, merged.step, (row | {"revision": revision} for row in rows))


def _sources(merged: MergedStep) -> int:
    frames = (item.frame for rank in merged.ranks for item in rank.items)
    return hash(
        tuple(
            (it.process, it.sequence)
            for it in frames
            if it.entries or it.vectors or it.sample_ids or it.signals or it.testimony
        )
    )
