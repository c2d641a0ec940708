"""A JSON object for each step: one on each line, or all in an array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from trainvitals_daemon.importers.columns import column_of
from trainvitals_daemon.importers.file import TORN, LogFile, json_fault
from trainvitals_daemon.importers.records import Record, flattened, records_of

_OBJECT = re.compile(r'\{\s*"')
_NAME = re.compile(r'[{,]\s*"([^"\n]{1,80})"\s*:')


def recognises(file: LogFile) -> bool:
    if isinstance(file.document, list):
        return True
    first = _OBJECT.search(file.text)
    names = _NAME.finditer(file.text, first.start()) if first else ()
    return any(column_of(name[1]) in ("step", "loss") for name in names)


def read(file: LogFile) -> Iterator[Record]:
    unit, found = objects(file)
    return records_of(file, ((place, flattened(entry)) for place, entry in found), unit)


def objects(file: LogFile) -> tuple[str, Iterator[tuple[int, dict[str, Any]]]]:
    """What places in the file are counted in, and each object with its place."""
    if file.document is None:
        return "line", _on_lines(file)
    entries = file.document if isinstance(file.document, list) else [file.document]
    return "entry", ((place, entry) for place, entry in enumerate(entries, 1) if isinstance(entry, dict))


def _on_lines(file: LogFile) -> Iterator[tuple[int, dict[str, Any]]]:
    """A rank's or a logger's prefix may stand before an object, and other output between them."""
    decode = json.JSONDecoder().raw_decode
    lines = file.text.split("\n")
    for number, line in enumerate(lines, 1):
        end = 0
        while start := _OBJECT.search(line, end):
            try:
                entry, end = decode(line, start.start())
                yield number, entry
            except (ValueError, RecursionError) as error:
                if number == len(lines):
                    file.note(TORN, f"line {number}")
                elif any(map(column_of, _NAME.findall(line))):
                    raise file.error(json_fault(error), f"line {number}") from error
                break
