"""What every importer yields, and how a mapping of names to values becomes that."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from trainvitals_daemon.importers.columns import best_names, column_of, tidy
from trainvitals_daemon.importers.file import LogFile
from trainvitals_daemon.importers.values import (
    AmbiguousValue,
    BadValue,
    number,
    seconds_since_1970,
    step_number,
)

# What is known, under the log's own names, tidied.
Values: TypeAlias = dict[str, float]
# A step and some of its values. Records come in the order written, and several may share a step.
Record: TypeAlias = tuple[int, Values]
# Bounds how deep objects are followed.
_LONGEST_PREFIX = 200


def records_of(
    file: LogFile,
    entries: Iterable[tuple[int, Mapping[str, Any]]],
    unit: str,
    decimal_mark: str | None = None,
) -> Iterator[Record]:
    """Each entry comes with its place in the file, counted in `unit`s, and has tidy names."""
    has_steps, counted = False, 0
    for place, entry in entries:
        step_name, has_loss = _shape(tuple(entry))
        try:
            if step_name is not None:
                has_steps, step = True, _step(step_name, entry[step_name])
            elif has_loss and not has_steps:
                step = counted = counted + 1
                file.note("there is no step column, so the rows are numbered from 1")
            else:
                if has_loss:
                    file.note("entries without a step were left out", f"{unit} {place}")
                continue
            values = numbers_in(entry, decimal_mark, skip=step_name)
        except ValueError as error:
            raise file.error(str(error), f"{unit} {place}") from error
        yield step, values


def numbers_in(entry: Mapping[str, Any], decimal_mark: str | None = None, skip: str | None = None) -> Values:
    """Text is passed over, except under a name that has a meaning: that raises ValueError."""
    values = {}
    for name, written in entry.items():
        if name == skip or written == "":
            continue
        try:
            value = written if type(written) is float else number(written, decimal_mark)
        except BadValue as error:
            column = column_of(name)
            if isinstance(error, AmbiguousValue) or column not in (None, "time", "step"):
                raise ValueError(f"{name} {error}") from error
            value = seconds_since_1970(written) if column == "time" and isinstance(written, str) else None
        if value is not None:
            values[name] = value
    return values


def flattened(entry: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A JSON object with tidy names, in which {"train": {"loss": 2}} is train/loss."""
    flat: dict[str, Any] = {}
    for name, value in entry.items():
        if type(value) is dict and len(prefix) < _LONGEST_PREFIX:
            flat |= flattened(value, f"{prefix}{name}/")
        else:
            flat[tidy(prefix + name)] = value
    return flat


def records_of_objects(file: LogFile, objects: Iterable[Any]) -> Iterator[Record]:
    entries = ((place, flattened(entry)) for place, entry in enumerate(objects, 1) if isinstance(entry, dict))
    return records_of(file, entries, "entry")


def _step(name: str, written: Any) -> int:
    try:
        return step_number(written)
    except BadValue as error:
        raise ValueError(f"{name} {error}") from error


@lru_cache(maxsize=256)
def _shape(names: tuple[str, ...]) -> tuple[str | None, bool]:
    best = best_names(names)
    return best.get("step"), "loss" in best
