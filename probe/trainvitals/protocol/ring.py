"""A rank's ring: a preallocated file, normally in shared memory, with one writer and one reader.

Positions count bytes ever written. Each record repeats its position and carries a checksum, so a
reader needs no memory ordering: a record that is half-visible or overwritten just fails the check.
Both sides use pread and pwrite rather than a mapping, so a truncated file or a full tmpfs cannot raise
SIGBUS. The writer holds a lock on the file for as long as it lives.
"""

import fcntl
import os
import stat
import struct
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from trainvitals.protocol.frames import MAX_FRAME_BYTES

_MAGIC = b"TVRING01"
_HEADER_BYTES = 64
_MAX_CAPACITY = 1 << 32
# For one call, so that a ring full of rubbish cannot hold the daemon up.
_SEARCH_BYTES, _MAX_SEARCHES = 1 << 16, 128
_WORD = struct.Struct("<Q")
_CAPACITY_AT, _OLDEST_AT, _END_AT, _STEP_AT, _ARCHIVED_AT = 8, 16, 24, 32, 48
_RECORD = struct.Struct("<QII")  # position, length, CRC-32

# What the host thread is doing; an accelerator may lag behind it.
Phase: TypeAlias = Literal["between", "forward", "backward", "optimizer"]
PHASES: tuple[Phase, ...] = get_args(Phase)
_ACTIVITY = struct.Struct("<QB???I")


class Activity(NamedTuple):
    step: int
    phase: Phase
    # For other ranks.
    waiting: bool = False
    # In the script's own code, after that phase.
    outside: bool = False
    compiling: bool = False
    # Changes with every sign of life.
    beats: int = 0


def ring_path(socket: Path, process: str) -> Path:
    return socket.with_name(f"{socket.name}.{process}.ring")


def rings_beside(socket: Path) -> dict[str, Path]:
    """Ring files by process id."""
    prefix = f"{socket.name}."
    return {
        path.name[len(prefix) : -len(".ring")]: path
        for path in socket.parent.glob("*.ring")
        if path.name.startswith(prefix)
    }


def _spans(position: int, length: int, capacity: int) -> tuple[int, int]:
    """The file offset of a position, and how much of `length` fits before the ring wraps."""
    offset = position % capacity
    return _HEADER_BYTES + offset, min(length, capacity - offset)


class RingWriter:
    def __init__(self, path: Path, capacity: int) -> None:
        self.path = path
        self.capacity = capacity
        self.end = 0
        self._starts: deque[int] = deque()
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            os.posix_fallocate(self._descriptor, 0, _HEADER_BYTES + capacity)
            os.pwrite(self._descriptor, _MAGIC + _WORD.pack(capacity), 0)
        except OSError:
            os.close(self._descriptor)
            path.unlink()
            raise

    def append(self, payload: bytes) -> bool:
        """Overwrites the oldest records if it must. False for a payload over a quarter of the ring."""
        size = _RECORD.size + len(payload)
        if size > self.capacity // 4:
            return False
        self._starts.append(self.end)
        while self._starts[0] < self.end + size - self.capacity:
            self._starts.popleft()
        os.pwrite(self._descriptor, _WORD.pack(self._starts[0]), _OLDEST_AT)
        self._write(_RECORD.pack(self.end, len(payload), zlib.crc32(payload)))
        self._write(payload)
        os.pwrite(self._descriptor, _WORD.pack(self.end), _END_AT)
        return True

    def share_with(self, uid: int) -> None:
        """Lets one other user open it, through an access list. A group would admit the other trainers."""
        if uid not in (0, os.geteuid()):
            # Linux's entries for the owner, a named user, the group, the mask and the rest.
            entries = ((1, 6, -1), (2, 6, uid), (4, 0, -1), (16, 6, -1), (32, 0, -1))
            packed = b"".join(struct.pack("<HHI", tag, rights, who % 2**32) for tag, rights, who in entries)
            os.setxattr(self._descriptor, "system.posix_acl_access", struct.pack("<I", 2) + packed)

    def mark(self, activity: Activity) -> None:
        step, phase, *states, beats = activity
        os.pwrite(
            self._descriptor, _ACTIVITY.pack(step, PHASES.index(phase), *states, beats % 2**32), _STEP_AT
        )

    def close(self) -> None:
        os.close(self._descriptor)

    def _write(self, data: bytes) -> None:
        offset, first = _spans(self.end, len(data), self.capacity)
        view = memoryview(data)
        os.pwrite(self._descriptor, view[:first], offset)
        if first < len(data):
            os.pwrite(self._descriptor, view[first:], _HEADER_BYTES)
        self.end += len(data)


class RingReader:
    def __init__(self, path: Path) -> None:
        """Raises OSError unless `path` is a regular ring file."""
        self.path = path
        self._position = 0
        self._descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        status = os.fstat(self._descriptor)
        self.owner = status.st_uid
        # A second name would be a link to a file from elsewhere.
        is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        is_ring = is_plain and os.pread(self._descriptor, len(_MAGIC), 0) == _MAGIC
        self._capacity = self._word(_CAPACITY_AT) if is_ring else 0
        if not _RECORD.size < self._capacity <= min(status.st_size - _HEADER_BYTES, _MAX_CAPACITY):
            self.close()
            raise OSError(f"{path} is not a ring")

    def read(self) -> Iterator[bytes]:
        """The payloads written since the last call, less any that were overwritten."""
        end = self._word(_END_AT)
        self._position, searches = max(self._position, end - self._capacity), 0
        while self._position < end and searches < _MAX_SEARCHES:
            payload = self._record_at(self._position)
            if payload is not None:
                self._position += _RECORD.size + len(payload)
                yield payload
            elif (oldest := self._word(_OLDEST_AT)) > self._position:
                self._position = oldest
            else:
                self._position, searches = self._next_header(end), searches + 1

    @property
    def activity(self) -> Activity:
        data = os.pread(self._descriptor, _ACTIVITY.size, _STEP_AT).ljust(_ACTIVITY.size, b"\0")
        step, phase, *rest = _ACTIVITY.unpack(data)
        return Activity(step, PHASES[phase % len(PHASES)], *rest)

    @property
    def archived(self) -> int:
        """The sequence number up to which some daemon has archived this ring's frames."""
        return self._word(_ARCHIVED_AT)

    @archived.setter
    def archived(self, sequence: int) -> None:
        os.pwrite(self._descriptor, _WORD.pack(sequence), _ARCHIVED_AT)

    def writer_is_alive(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def watch(self, on_release: Callable[[], object]) -> threading.Thread:
        """Calls `on_release`, on a thread of its own, at the very moment that the writer lets go."""
        descriptor = os.dup(self._descriptor)

        def wait() -> None:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH)
                on_release()
            finally:
                os.close(descriptor)

        thread = threading.Thread(target=wait, daemon=True)
        thread.start()
        return thread

    def close(self) -> None:
        os.close(self._descriptor)

    def _word(self, offset: int) -> int:
        return int.from_bytes(os.pread(self._descriptor, _WORD.size, offset), "little")

    def _next_header(self, end: int) -> int:
        """After damage, such as a truncation. A record begins with its own position."""
        start = self._position + 1
        data = self._read(start, min(end - start, _SEARCH_BYTES))
        if (count := len(data) - _WORD.size + 1) <= 0:
            return end
        words = np.ndarray((count,), "<u8", data, strides=(1,))
        found = np.flatnonzero(words - np.uint64(start) == np.arange(count, dtype=np.uint64))
        return start + int(found[0] if len(found) else count)

    def _record_at(self, position: int) -> bytes | None:
        header = self._read(position, _RECORD.size)
        if len(header) < _RECORD.size:
            return None
        written_at, length, checksum = _RECORD.unpack(header)
        if written_at != position or not 0 < length <= min(self._capacity // 4, MAX_FRAME_BYTES):
            return None
        payload = self._read(position + _RECORD.size, length)
        return payload if zlib.crc32(payload) == checksum else None

    def _read(self, position: int, length: int) -> bytes:
        offset, first = _spans(position, length, self._capacity)
        data = os.pread(self._descriptor, first, offset)
        return data if first == length else data + os.pread(self._descriptor, length - first, _HEADER_BYTES)
