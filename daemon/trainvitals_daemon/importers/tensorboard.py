"""A TensorBoard run: one event file, or a folder of them."""

import heapq
import itertools
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter
from pathlib import Path

from trainvitals_daemon.importers.columns import is_by_step, tidy
from trainvitals_daemon.importers.event_files import Scalar, is_event_file, scalars_in
from trainvitals_daemon.importers.file import LogFile
from trainvitals_daemon.importers.records import Record

_EVENTS = "*tfevents*"
_DEPTH = 4
# As Keras and many scripts lay out one run.
_SPLITS = {"train", "val", "valid", "validation", "eval", "test"}


def recognises(file: LogFile) -> bool:
    return any(_event_folders(file.path)) if file.path.is_dir() else is_event_file(file)


def read(file: LogFile) -> Iterator[Record]:
    scalars = _folder_scalars(file) if file.path.is_dir() else scalars_in(file)
    wanted = (scalar for scalar in scalars if _is_wanted(scalar.tag))
    for step, group in itertools.groupby(wanted, attrgetter("step")):
        values = {}
        for time, _, tag, value in group:
            values[tidy(tag)], values["wall_time"] = value, time
        yield step, values


@lru_cache(maxsize=1 << 16)
def _is_wanted(tag: str) -> bool:
    # Lightning writes hp_metric as a placeholder.
    return tag != "hp_metric" and is_by_step(tag)


def _event_folders(folder: Path) -> Iterator[Path]:
    return (path.parent for depth in range(_DEPTH) for path in folder.glob("*/" * depth + _EVENTS))


def _folder_scalars(file: LogFile) -> Iterator[Scalar]:
    found = set(_event_folders(file.path))
    folders = sorted(folder for folder in found if found.isdisjoint(folder.parents))
    if len(folders) == 1:
        parts = sorted({path.parent for path in folders[0].glob(f"*/{_EVENTS}")})
        streams = [_in_turn(file, folders[0]), *(_part(file, folder) for folder in parts)]
    elif len({folder.parent for folder in folders}) == 1 and {folder.name for folder in folders} <= _SPLITS:
        streams = [_part(file, folder) for folder in folders]
    else:
        raise file.error(f"it holds {len(folders)} TensorBoard runs; give one, such as {folders[-1]}")
    return heapq.merge(*streams, key=attrgetter("time"))


def _in_turn(file: LogFile, folder: Path) -> Iterator[Scalar]:
    """Each launch writes a file of its own, whose name starts with the time."""
    for path in sorted(folder.glob(_EVENTS)):
        if path.is_file() and path.stat().st_size:
            yield from scalars_in(LogFile(path, file.notes))


def _part(file: LogFile, folder: Path) -> Iterator[Scalar]:
    """`add_scalars("loss", {"train": x})` writes the tag `loss` into the folder `loss_train`."""
    for scalar in _in_turn(file, folder):
        main = scalar.tag.replace("/", "_") + "_"
        if folder.name in _SPLITS:
            yield scalar._replace(tag=f"{folder.name}/{scalar.tag}")
        elif folder.name.startswith(main):
            yield scalar._replace(tag=f"{scalar.tag}/{folder.name.removeprefix(main)}")
        else:
            file.note("the event files in other subfolders were left out", folder.name)
            return
