"""What llm.c prints, and the main.log that it writes."""

import re
from collections.abc import Iterator

from trainvitals_daemon.importers.file import TORN, LogFile
from trainvitals_daemon.importers.printed import printed_number
from trainvitals_daemon.importers.records import Record, Values

_VALUE = r"([^\s|()]+)"
_LOGGED = re.compile(
    r"s(?<!\ws):(\d{1,18})(?= +(?:trl|tel|eval):)((?:[ \t]+(?:trl|tel|eval|lr|norm):\S+)+)", re.IGNORECASE
)
_LOGGED_NAMES = {"trl": "loss", "tel": "val_loss", "eval": "hellaswag", "lr": "lr", "norm": "grad_norm"}
# The CPU program alone prints no total, and counts from 0.
_STEP = (
    r"step +(?P<step>\d{1,18})(?P<total>/\d+)?(?(total)(?: *\||:)|:(?=.{0,40}\(took))"
    r" +(?=(?:train )?loss [^\s=:,]+(?:,\d+)? [(|])"
)
_PRINTED_STEP = re.compile(_STEP, re.IGNORECASE)
_PRINTED = re.compile(
    rf"{_STEP}(?P<fields>.*)|val loss (?P<val_loss>\S+)[ \t]*$|HellaSwag: \d+/\d+ = (?P<hellaswag>\S+)",
    re.IGNORECASE | re.MULTILINE,
)
_FIELD = re.compile(rf"(loss|norm|lr) +{_VALUE}|(?<![\d.,])([\d.,]+)(?: (ms|tok/s)|% \w+ (mfu))")
_FIELD_NAMES = {"norm": "grad_norm", "ms": "step_seconds", "tok/s": "tokens_per_second"}
_WHOLE = re.compile(r"(?:norm:\d+[.,]\d\d|l:\d+[.,]\d{4,}|nan|inf|tok/s|\))\s*$", re.IGNORECASE)


def recognises_log(file: LogFile) -> bool:
    return ":" in file.text and _LOGGED.search(file.text) is not None


def read_log(file: LogFile) -> Iterator[Record]:
    """`s` is the number of steps done before, so a training line belongs to the step after it."""
    for match in _LOGGED.finditer(file.text):
        fields = [field.partition(":") for field in match[2].lower().split()]
        if not _is_torn(file, match):
            values = _values(file, [(_LOGGED_NAMES[name], text) for name, _, text in fields], match)
            yield int(match[1]) + (fields[0][0] == "trl"), values


def recognises_output(file: LogFile) -> bool:
    return " " in file.text and _PRINTED_STEP.search(file.text) is not None


def read_output(file: LogFile) -> Iterator[Record]:
    """An evaluation has no number. It comes before a step, or after the last one."""
    step = 0
    evaluation: Values = {}
    for match in _PRINTED.finditer(file.text):
        if not match["step"]:
            fields = [(name, match[name]) for name in ("val_loss", "hellaswag") if match[name]]
            evaluation |= _values(file, fields, match)
            continue
        if _is_torn(file, match):
            break
        step = int(match["step"]) + (match["total"] is None)
        if evaluation:
            yield step - 1, evaluation
            evaluation = {}
        fields = [
            (_FIELD_NAMES.get(name := label or unit or share, name), after or before)
            for label, after, before, unit, share in _FIELD.findall(match["fields"].lower())
        ]
        values = _values(file, fields, match)
        if "step_seconds" in values:
            values["step_seconds"] /= 1000
        yield step, values
    yield step, evaluation


def _is_torn(file: LogFile, match: re.Match[str]) -> bool:
    """A last line without its line end is whole only if it ends as llm.c ends one."""
    torn = match.end() == len(file.text) and not _WHOLE.search(match[0][-32:])
    if torn:
        file.note(TORN, file.line_at(match.start()))
    return torn


def _values(file: LogFile, fields: list[tuple[str, str]], match: re.Match[str]) -> Values:
    values = ((name, printed_number(file, text, match.start())) for name, text in fields)
    return {name: value for name, value in values if value is not None}
