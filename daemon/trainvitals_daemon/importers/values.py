"""Numbers and times as programs, spreadsheets and people write them."""

import math
import re
import reprlib
import unicodedata
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

_WORDS: dict[str, float | None] = {
    **dict.fromkeys(["", "-", "--", "\u2013", "\u2014", "na", "n/a", "#n/a", "<na>", "none", "null"]),
    **dict.fromkeys(["nan(ind)", "-nan(ind)"], math.nan),
    "true": 1.0,
    "false": 0.0,
}
_TENSOR = re.compile(r"(?:tensor|np\.float\d+)\(\[?([^\],)]+).*\)")
_SPACED_THOUSANDS = re.compile("(?<=\\d)[ '\u2019](?=\\d{3}(?!\\d))")
# 1,234 and 1.234 are a thousand apart, depending on who wrote them.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_WITH_DECIMAL_MARK = {
    mark: re.compile(rf"[+-]?(?:\d*|[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+)(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?")
    for mark, other in (".,", ",.")
}


class BadValue(ValueError):
    """The message is the cause, to follow the name of the column."""

    def __init__(self, value: Any, fault: str) -> None:
        super().__init__(f"{reprlib.repr(value)} {fault}")


class AmbiguousValue(BadValue):
    pass


def number(value: Any, decimal_mark: str | None = None) -> float | None:
    """None stands for unknown. `decimal_mark` settles 1,234 and 1.234; without it, the first is refused."""
    if value is None:
        return None
    try:
        if decimal_mark != "," or "." not in value:
            return float(value)
    except (TypeError, OverflowError):
        raise BadValue(value, "is not a number") from None
    except ValueError:
        pass
    return _written_number(value, decimal_mark)


def decimal_mark_of(cells: Iterable[str]) -> str | None:
    """The mark that all the unambiguous numbers among the cells use, if there is one."""
    marks = set()
    for cell in map(_plain, cells):
        fitting = [mark for mark, form in _WITH_DECIMAL_MARK.items() if form.fullmatch(cell)]
        if len(fitting) == 1:
            marks.add(fitting[0])
    return marks.pop() if len(marks) == 1 else None


def step_number(value: Any) -> int:
    if type(value) is int and abs(value) < 1 << 62:
        return value
    # A step is whole, so a mark before three digits can only group thousands.
    grouped = _EITHER.fullmatch(value.strip()) if isinstance(value, str) else None
    step = float(grouped[0].replace(grouped[1], "")) if grouped else number(value)
    if step is None or not step.is_integer() or abs(step) >= 1 << 62:
        raise BadValue(value, "is not a whole number")
    return int(step)


def seconds_since_1970(text: str) -> float | None:
    """Of an ISO 8601 date and time. One without a zone is taken as UTC, to read the same everywhere."""
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _plain(text: str) -> str:
    text = text.strip()
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u221e", "inf")
    return _SPACED_THOUSANDS.sub("", text)


def _written_number(written: str, decimal_mark: str | None) -> float | None:
    text = _plain(written).lower()
    if text in _WORDS:
        return _WORDS[text]
    if tensor := _TENSOR.fullmatch(text):
        text, decimal_mark = tensor[1], "."
    if decimal_mark is None and "," in text and _EITHER.fullmatch(text):
        thousands, decimal = text.replace(",", ""), text.replace(",", ".")
        raise AmbiguousValue(written, f"could be {thousands} or {decimal}; write it as one of these")
    for mark, other in (",.", ".,") if decimal_mark == "," else (".,", ",."):
        if _WITH_DECIMAL_MARK[mark].fullmatch(text):
            text = text.replace(other, "").replace(mark, ".")
            break
    try:
        return float(text)
    except ValueError:
        raise BadValue(written, "is not a number") from None
