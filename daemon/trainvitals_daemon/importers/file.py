"""A log as bytes, text or JSON, and the way to tell the user about a place in it."""

import gzip
import io
import json
import re
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any

from trainvitals_daemon.errors import UserError
from trainvitals_daemon.text import printable

MAX_BYTES = 1 << 30
# Steps times columns. Each costs about 50 bytes once it is in a row.
MAX_CELLS = 50_000_000
TORN = "the last entry is cut off, and was left out"
_GZIP = b"\x1f\x8b"
_ANSI = re.compile(r"\x1b(?:\[[0-9;?]*[A-Za-z]|\(B)")
# A title or a code fence may stand above it.
_JSON_START = re.compile(r'^[ \t]*(?=(?:\[\s*)?\{\s*")', re.MULTILINE)
_TITLE_CHARACTERS = 4096


class LogFile:
    def __init__(self, path: Path, notes: dict[str, str] | None = None) -> None:
        self.path = path
        # By cause, so that a fault on every line is told once.
        self.notes = {} if notes is None else notes

    def error(self, cause: str, place: str = "") -> UserError:
        return UserError(self._told(cause, place))

    def note(self, cause: str, place: str = "") -> None:
        """For what was left out or assumed."""
        if cause not in self.notes:
            self.notes[cause] = self._told(cause, place)

    def line_at(self, offset: int) -> str:
        """Counts from the start of the text, so it is not for every line."""
        number = self.text.count("\n", 0, offset) + 1
        return f"line {number}"

    def check_size(self, rows: int, columns: int) -> None:
        if rows * columns > MAX_CELLS:
            raise self.error(
                f"{rows:,} rows of {columns:,} columns are past the limit of {MAX_CELLS:,} cells; "
                "split the log or drop columns"
            )

    @cached_property
    def data(self) -> bytes:
        self._check_length(self.path.stat().st_size)
        with self.path.open("rb") as file:
            data = self._read(gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file)
        if not data:
            raise self.error("the file is empty")
        return data

    @cached_property
    def text(self) -> str:
        """Without colour, and with plain line ends. A stray byte from another program costs one character."""
        data = self.data
        # The bytes of a long log are not worth keeping beside its text.
        del self.data
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
        # Text copied from a web page has no-break spaces.
        return _ANSI.sub("", text).replace("\xa0", " ")

    @cached_property
    def document(self) -> Any:
        """The file's one JSON value; None if it holds none, or one on each line."""
        start = _JSON_START.search(self.text, 0, _TITLE_CHARACTERS)
        if start is None or '{"' in self.text[: start.start()]:
            return None
        try:
            document, end = json.JSONDecoder().raw_decode(self.text, start.end())
        except (ValueError, RecursionError) as error:
            if self.text.partition("\n")[2].startswith('{"'):
                return None
            place = f"line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise self.error(json_fault(error), place) from error
        # A title is short, and so is a closing fence; more than that makes it one line of a longer log.
        rest = self.text[end : end + _TITLE_CHARACTERS]
        return None if rest.strip("` \t\n\x1a\0") else document

    def _read(self, file: io.BufferedIOBase) -> bytes:
        data = io.BytesIO()
        try:
            while piece := file.read1(1 << 22):
                data.write(piece)
                self._check_length(data.tell())
        except EOFError:
            self.note("the gzip stream is cut off; what comes before the cut was read")
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self.error(f"the gzip stream is damaged ({error})") from error
        return data.getvalue()

    def _check_length(self, length: int) -> None:
        if length > MAX_BYTES:
            raise self.error(f"it is past the limit of {MAX_BYTES >> 20:,} MiB, uncompressed; split the log")

    def _told(self, cause: str, place: str) -> str:
        return printable(f"{self.path}, {place}: {cause}" if place else f"{self.path}: {cause}")


def json_fault(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return "the JSON is nested too deeply, or a number in it is too long"
    if error.pos >= len(error.doc.rstrip()):
        return "the JSON is cut off"
    return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
