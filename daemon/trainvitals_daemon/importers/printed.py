"""What the logs that trainers print have in common."""

from trainvitals_daemon.importers.file import LogFile
from trainvitals_daemon.importers.values import BadValue, number

_GARBLED = "a value is not a number, perhaps because other output ran into it; such values were left out"


def printed_number(file: LogFile, text: str, offset: int) -> float | None:
    """One garbled line must not cost a whole log. printf groups nothing, so a comma is decimal."""
    try:
        return number(text.replace(",", "."))
    except BadValue:
        if _GARBLED not in file.notes:
            file.note(_GARBLED, file.line_at(offset))
        return None
