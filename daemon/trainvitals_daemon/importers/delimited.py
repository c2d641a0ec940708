"""CSV and its kin: a header, then a row for each step."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.importers.chart_export import split_runs
from trainvitals_daemon.importers.columns import best_names, tidy
from trainvitals_daemon.importers.file import TORN, LogFile
from trainvitals_daemon.importers.records import Record, records_of
from trainvitals_daemon.importers.values import AmbiguousValue, BadValue, decimal_mark_of, number

if TYPE_CHECKING:
    from _csv import Reader

# The header is the line that one of these splits into the most names that have a meaning.
_SEPARATORS = ",;\t| "
_HEADER_WITHIN_LINES = 200
_HEAD_CHARACTERS = 1 << 20
_SAMPLE_CELLS = 50_000
_JSON_KEY = re.compile(r'\{\s*"\w')


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    runs: list[str]


def recognises(file: LogFile) -> bool:
    return _find_header(file) is not None


def read(file: LogFile) -> Iterator[Record]:
    header = _find_header(file)
    assert header is not None
    if len(header.runs) > 1:
        raise file.error(f"it charts {len(header.runs)} runs; export one, such as {header.runs[0]}")
    if header.runs:
        file.note("it is a chart's export, so a point may be the mean of several steps or runs")
    file.check_size(file.text.count("\n"), len({*header.names, *TABLES["steps"]}))
    lines = file.text.split("\n")
    cells = (cell for _, row in _rows(file, lines, header) for cell in row.values())
    return records_of(
        file, _rows(file, lines, header), "line", decimal_mark_of(itertools.islice(cells, _SAMPLE_CELLS))
    )


def _split(lines: Iterable[str], separator: str) -> "Reader":
    return csv.reader(
        map(str.strip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True
    )


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(_split([line], separator), [])
    except csv.Error:
        return []


def _find_header(file: LogFile) -> _Header | None:
    lines = file.text[:_HEAD_CHARACTERS].split("\n")[:_HEADER_WITHIN_LINES]
    # A line of JSON splits into names and numbers too.
    lines = ["" if _JSON_KEY.search(line) else line for line in lines]
    candidates = [found for separator in _SEPARATORS for found in _possible_headers(lines, separator)]
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _possible_headers(lines: list[str], separator: str) -> Iterator[tuple[tuple[int, ...], _Header]]:
    """Each with its merit: rows below it, names that have a meaning, and an early line."""
    # The numbers of cells, and of numeric cells, in the lines below.
    shapes: set[tuple[int, int]] = set()
    for index, line in reversed(list(enumerate(lines))):
        # numpy.savetxt writes its header as a comment.
        runs, cells = split_runs(_cells(line.removeprefix("# "), separator))
        names = list(map(tidy, cells))
        if _is_header(names):
            known = len(best_names(names))
            # Prose splits at spaces too, and a title may be one word.
            if separator == " ":
                has_rows = any(count == len(names) and numeric > count / 2 for count, numeric in shapes)
            else:
                has_rows = any(numeric >= min(2, len(names)) for _, numeric in shapes)
            if has_rows or (separator != " " and known > 1):
                yield (has_rows, known, -index), _Header(index + 1, separator, names, runs)
        else:
            shapes.add((len(names), _count_numbers(names)))


def _is_header(names: list[str]) -> bool:
    return bool({"step", "loss"} & best_names(names).keys()) and not _count_numbers(names)


def _count_numbers(cells: list[str]) -> int:
    return sum(map(_is_number, cells))


def _is_number(cell: str) -> bool:
    try:
        return number(cell) is not None
    except BadValue as error:
        return isinstance(error, AmbiguousValue)


def _rows(file: LogFile, lines: list[str], header: _Header) -> Iterator[tuple[int, dict[str, str]]]:
    names, key = header.names, _key_column(file, header.names, header.line)
    # The line ends are put back for cells that span lines.
    reader = _split((f"{line}\n" for line in itertools.islice(lines, header.line, None)), header.separator)
    line = header.line
    try:
        for cells in reader:
            start, line = line + 1, header.line + reader.line_num
            if line > start and line >= len(lines) - 1 and cells[-1].endswith("\n"):
                raise file.error("a quote opens here and is never closed", f"line {start}")
            if not (key < len(cells) and (cells[key].isdigit() or _is_number(cells[key]))):
                if _is_header(again := list(map(tidy, split_runs(cells)[1]))) and len(best_names(again)) > 1:
                    names, key = again, _key_column(file, again, line)
                    continue
                if len(cells) < len(names) or not _count_numbers(cells):
                    if "".join(cells).strip("`-:| \t"):
                        file.note("lines that are not rows of the table were passed over", f"line {line}")
                    continue
            if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
                hint = "; quote numbers that have a comma" if header.separator == "," else ""
                raise file.error(f"{len(cells)} cells under {len(names)} column names{hint}", f"line {line}")
            if len(cells) < len(names) and line == len(lines):
                file.note(TORN, f"line {line}")
                continue
            row = dict(zip(names, cells, strict=False))
            # A column without a name is a row index, or comes from a separator at the end.
            row.pop("", None)
            yield line, row
    except csv.Error as error:
        raise file.error(f"not valid CSV ({error}); is a quote left open?", f"line {line + 1}") from error


def _key_column(file: LogFile, names: list[str], line: int) -> int:
    """The index of the column that every row fills."""
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise file.error(f"two columns are named {name}", f"line {line}")
        seen.add(name)
    best = best_names(names)
    return names.index(best.get("step") or best["loss"])
