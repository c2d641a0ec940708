"""The expert-freq layout: a JSON line for each step, with tokens per expert by layer and cycle."""

import re
from collections.abc import Iterator
from typing import Annotated

import msgspec
import numpy as np

from trainvitals_daemon.analysis.experts import load_figures
from trainvitals_daemon.archive.columns import frame_of, joined
from trainvitals_daemon.importers.details import Details
from trainvitals_daemon.importers.file import LogFile
from trainvitals_daemon.importers.json_lines import objects
from trainvitals_daemon.importers.records import Record
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.text import printable

_LAYERS = re.compile(r'"layers"\s*:\s*\{\s*"[^"\n]+"\s*:\s*\{\s*"c[A-Z]?\d+"\s*:\s*\[', re.IGNORECASE)
_MARK = re.compile(rb"n\0?_\0?e\0?x\0?p\0?e\0?r\0?t\0?s", re.IGNORECASE)
_CYCLE = Annotated[str, msgspec.Meta(pattern=r"^[cC][A-Za-z]?\d{1,6}$")]
_Count = Annotated[float, msgspec.Meta(ge=0, lt=2**53)]
_HEAD = 1 << 20


class _Entry(msgspec.Struct):
    step: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    n_experts: Annotated[int, msgspec.Meta(ge=1)]
    layers: dict[str, dict[_CYCLE, list[_Count]]]


def recognises(file: LogFile) -> bool:
    return file.path.is_file() and bool(
        _MARK.search(file.data, 0, _HEAD) and _LAYERS.search(file.text, 0, _HEAD)
    )


def read(file: LogFile) -> Details:
    entries: dict[tuple[int, int], _Entry] = {}
    attempt, reached = 1, -1
    unit, found = objects(file)
    for place, written in found:
        written = {name.lower(): value for name, value in written.items()}
        if "layers" not in written:
            file.note("entries without layers were left out", f"{unit} {place}")
            continue
        try:
            entry = msgspec.convert(written, _Entry, strict=False)
        except msgspec.ValidationError as error:
            raise file.error(str(error), f"{unit} {place}") from error
        for name, cycles in entry.layers.items():
            if len({len(counts) for counts in cycles.values()}) > 1:
                raise file.error(f"the cycles of {name} differ in their number of experts", f"{unit} {place}")
            if any(len(counts) > entry.n_experts for counts in cycles.values()):
                raise file.error(f"{name} has more counts than n_experts", f"{unit} {place}")
        attempt, reached = attempt + (entry.step < reached), entry.step
        entries[attempt, entry.step] = entry
    frames = (frame_of(list(_rows(attempt, entry)), "experts") for (attempt, _), entry in entries.items())
    steps: list[Record] = [
        (step, {"attempt": float(attempt), "n_experts": float(entry.n_experts)})
        for (attempt, step), entry in entries.items()
    ]
    return Details({"experts": joined(frames).rechunk()} if entries else {}, steps)


def _rows(attempt: int, entry: _Entry) -> Iterator[Row]:
    for name, written in entry.layers.items():
        cycles = {int(re.sub(r"\D", "", cycle)): counts for cycle, counts in written.items() if counts}
        if not cycles:
            continue
        pooled = np.sum(list(cycles.values()), axis=0).tolist()
        labels = {"name": printable(name), "stack": printable(name.partition("/")[0]), "part": "moe"}
        # What runs once has only the row that pools its calls.
        for cycle, counts in [(None, pooled), *(sorted(cycles.items()) if max(cycles) else ())]:
            yield {"attempt": attempt, "step": entry.step, "cycle": cycle, **labels, **load_figures(counts)}
