"""Appends to one table's current segment, and compresses it once it is full."""

import contextlib
import gzip
import logging
import os
import shutil
from concurrent.futures import Executor
from pathlib import Path

from trainvitals_daemon.archive.format import segments_in

SEGMENT_BYTES = 16 << 20

_log = logging.getLogger(__name__)


class SegmentWriter:
    """Never appends to a file that it did not create, so a torn line is always a file's last."""

    def __init__(self, folder: Path, attempt: int, suffix: str, header: bytes, compressor: Executor) -> None:
        self._folder = folder
        self._attempt = attempt
        self._suffix = suffix
        self._header = header
        self._compressor = compressor
        self._path: Path | None = None
        self._size = 0
        self._first = self._last = 0

    def append(self, lines: bytes, step: int) -> None:
        """Writes all of `lines` or, raising OSError, none."""
        if self._path is None:
            self._path, self._size, self._first, self._last = self._create(), 0, step, step
        data = lines if self._size else self._header + lines
        try:
            # Opened anew each time: a daemon with many runs would otherwise run out of descriptors.
            with self._path.open("r+b") as file:
                file.seek(self._size)
                file.write(data)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.truncate(self._path, self._size)
            if isinstance(error, FileNotFoundError):
                self._path = None
            raise
        self._size += len(data)
        self._first, self._last = min(self._first, step), max(self._last, step)
        if self._size >= SEGMENT_BYTES:
            closed = self._path.with_name(
                f"{self._path.stem}.steps-{self._first}-{self._last}{self._suffix}.gz"
            )
            self._compressor.submit(_compress, self._path, closed)
            self._path = None

    def _create(self) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        taken = (segment.number for segment in segments_in(self._folder) if segment.attempt == self._attempt)
        number = max(taken, default=0)
        while True:
            number += 1
            path = self._folder / f"{self._attempt:04}-{number:06}{self._suffix}"
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                return path


def _compress(plain: Path, closed: Path) -> None:
    unfinished = closed.with_name(f".{closed.name}")
    try:
        with plain.open("rb") as source, unfinished.open("wb") as file:
            with gzip.GzipFile(plain.name, "wb", 6, file) as target:
                shutil.copyfileobj(source, target)
            file.flush()
            os.fsync(file)
        unfinished.rename(closed)
        plain.unlink()
    except OSError as error:
        _log.warning("left %s uncompressed: %s", plain, error)
        unfinished.unlink(missing_ok=True)
