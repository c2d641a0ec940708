"""What the probe has told the user. Each thing is said once, and `doctor` repeats it."""

import contextlib
import sys

_MAX_NOTES = 100

notes: list[str] = []
failed_parts: set[str] = set()


def encodable(text: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which no frame could carry."""
    return text.encode(errors="backslashreplace").decode()


def note(text: str) -> None:
    text = encodable(text)
    if text not in notes and len(notes) < _MAX_NOTES:
        notes.append(text)
        say(text)


def say(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be closed
        sys.stderr.write(f"trainvitals: {text}\n")


def fail(part: str, error: Exception) -> None:
    failed_parts.add(part)
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    where = f" at {trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}" if trace else ""
    cause = str(error).partition("\n")[0][:300]
    note(f"turned off '{part}' after {type(error).__name__}{where}: {cause}. Training goes on.")
