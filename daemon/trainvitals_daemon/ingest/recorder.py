"""Decides when a merged step goes to the archive, and with how much detail."""

from collections import deque
from dataclasses import dataclass

from trainvitals_daemon.archive.writer import AttemptWriter
from trainvitals_daemon.merge.step import MergedStep

# What a script logs just after its optimizer step should not cost every step a second row.
_HOLD_SECONDS = 2.0
STEPS_AROUND_INCIDENT = 5
# An incident that never ends must not turn every later step into per-tensor rows.
MAX_DETAILED_STEPS = 100
_MAX_REMEMBERED = 1 << 16


@dataclass(slots=True)
class _Written:
    revision: int = -1
    # Which ranks and frames its per-tensor rows were made from; None if it has none.
    detail: int | None = None


class Recorder:
    def __init__(self, writer: AttemptWriter, interval: int) -> None:
        self._writer = writer
        self._interval = interval
        self._held: dict[int, tuple[MergedStep, float]] = {}
        self._written: dict[int, _Written] = {}
        self._recent: deque[MergedStep] = deque(maxlen=STEPS_AROUND_INCIDENT + 1)
        self._detailed: deque[range] = deque(maxlen=16)
        self._newest = -1

    def add(self, merged: MergedStep, now: float) -> None:
        self._held[merged.step] = merged, self._held.get(merged.step, (merged, now))[1]
        if merged.step > self._newest:
            self._newest = merged.step
            self._recent.append(merged)
        else:
            revised = (merged if old.step == merged.step else old for old in self._recent)
            self._recent = deque(revised, self._recent.maxlen)

    def keep_detail(self, first_step: int, last_step: int) -> None:
        """For an incident's abnormal steps so far."""
        last_step = min(last_step, first_step + MAX_DETAILED_STEPS)
        steps = range(first_step - STEPS_AROUND_INCIDENT, last_step + STEPS_AROUND_INCIDENT + 1)
        if steps not in self._detailed:
            self._detailed.append(steps)
            for merged in self._recent:
                if merged.step in steps and merged.step not in self._held:
                    self._write_detail(merged)

    def holds(self, step: int) -> bool:
        return step in self._held

    def flush(self, now: float, force: bool = False) -> None:
        for step, (merged, since) in sorted(self._held.items()):
            if force or step < self._newest or now - since >= _HOLD_SECONDS:
                del self._held[step]
                written = self._written.setdefault(step, _Written())
                written.revision += 1
                # Detail first, so that a live reader who sees the step can rely on its tensors.
                wanted = step % self._interval == 0 or any(step in steps for steps in self._detailed)
                if wanted or written.detail is not None:
                    self._write_detail(merged)
                self._writer.write_rows("steps", step, [merged.row | {"revision": written.revision}])
                if len(self._written) > _MAX_REMEMBERED:
                    self._written = dict(list(self._written.items())[_MAX_REMEMBERED // 2 :])

    def _write_detail(self, merged: MergedStep) -> None:
        written = self._written.setdefault(merged.step, _Written(0))
        frames = (item.frame for rank in merged.ranks for item in rank.items)
        sources = hash(
            tuple((frame.process, frame.sequence) for frame in frames if frame.entries or frame.sample_ids)
        )
        if written.detail != sources:
            written.detail = sources
            if merged.tensors is not None:
                self._writer.write_tensors(merged.step, written.revision, merged.tensors)
            rows = (rank.row() | {"revision": written.revision} for rank in merged.ranks)
            self._writer.write_rows("ranks", merged.step, rows)
