"""A bounded store of messages that outlives the daemon: a node's backlog, or the steps that a root holds."""

import contextlib
import hashlib
import itertools
import logging
import os
import socket
import sqlite3
import time
from pathlib import Path

from trainvitals_daemon.archive.runs import folder_name
from trainvitals_daemon.errors import UserError

# What is kept in memory while the disk takes nothing.
_MEMORY_BYTES = 64 << 20

_log = logging.getLogger(__name__)


class Store:
    """Past its limit it drops the oldest. Numbers only ever rise, also across restarts."""

    def __init__(self, archive: Path, purpose: str, limit_bytes: int) -> None:
        self._limit = limit_bytes
        self._database, self._path = _claim(archive, purpose)
        run = self._database.execute
        run("CREATE TABLE IF NOT EXISTS messages (number INTEGER PRIMARY KEY, label TEXT, size, data BLOB)")
        # An id of its own for each start would make the root take the whole backlog for new.
        run("CREATE TABLE IF NOT EXISTS facts AS SELECT ? AS id", (os.urandom(8).hex(),))
        self.id: str = run("SELECT id FROM facts").fetchone()[0]
        rows = run("SELECT number, label, size FROM messages ORDER BY number").fetchall()
        # By number, in order: label and size.
        self.index: dict[int, tuple[str, int]] = {number: (label, size) for number, label, size in rows}
        self.bytes = sum(size for _, size in self.index.values())
        self.dropped = 0
        self._in_memory: dict[int, bytes] = {}
        self._memory_bytes = 0

    def put(self, data: bytes, label: str = "") -> int:
        number = max(time.time_ns() // 1000, next(reversed(self.index), 0) + 1)
        while self.index and self.bytes + len(data) > self._limit:
            self._drop(next(iter(self.index)))
        try:
            self._database.execute(
                "INSERT INTO messages VALUES (?, ?, ?, ?)", (number, label, len(data), data)
            )
        except sqlite3.Error as error:
            if not self._in_memory:
                _log.warning("cannot write %s (%s), so the backlog is kept in memory", self._path, error)
            while self._in_memory and self._memory_bytes + len(data) > _MEMORY_BYTES:
                self._drop(next(iter(self._in_memory)))
            self._in_memory[number] = data
            self._memory_bytes += len(data)
        self.index[number] = label, len(data)
        self.bytes += len(data)
        return number

    def get(self, number: int) -> bytes:
        if number in self._in_memory:
            return self._in_memory[number]
        return bytes(
            self._database.execute("SELECT data FROM messages WHERE number = ?", (number,)).fetchone()[0]
        )

    def remove(self, number: int) -> None:
        self.bytes -= self.index.pop(number)[1]
        if number in self._in_memory:
            self._memory_bytes -= len(self._in_memory.pop(number))
        else:
            # One that stays behind is delivered again after a restart, which does no harm.
            with contextlib.suppress(sqlite3.Error):
                self._database.execute("DELETE FROM messages WHERE number = ?", (number,))

    def close(self) -> None:
        self._database.close()
        if not self.index:
            self._path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                self._path.parent.rmdir()

    def _drop(self, number: int) -> None:
        if not self.dropped:
            _log.warning("the backlog is full, and drops its oldest steps; backlog_megabytes sets its size")
        self.dropped += 1
        self.remove(number)


def _claim(archive: Path, purpose: str) -> tuple[sqlite3.Connection, Path]:
    """Daemons that share a host and an archive each take the first file that is not in use."""
    stem = f"{folder_name(socket.gethostname())}-{hashlib.sha256(purpose.encode()).hexdigest()[:8]}"
    (archive / ".backlog").mkdir(mode=0o700, parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = archive / ".backlog" / f"{stem}-{number}.sqlite"
        database = sqlite3.connect(path, timeout=0, isolation_level=None)
        try:
            # An exclusive lock lets the log work on a network file system. It must outlive the
            # process, not the machine, whose ranks would be gone too.
            database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL;"
                "PRAGMA synchronous = OFF; BEGIN EXCLUSIVE; COMMIT"
            )
        except sqlite3.Error as error:
            database.close()
            if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                _log.warning("%s is damaged, and what it held is lost; it can be deleted", path)
            elif error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise UserError(f"cannot keep a backlog in {path}: {error}") from error
        else:
            return database, path
    raise AssertionError
