"""Watches one rank from outside: its ring's header, its process, and the moment at which it ends."""

import contextlib
import fcntl
import math
import os
import struct
import threading
import time

from trainvitals.protocol.frames import Farewell, Identity
from trainvitals.protocol.process import Process, look_at
from trainvitals.protocol.ring import Activity, RingReader
from trainvitals_daemon.detectors.presence import Ending, Presence
from trainvitals_daemon.text import printable

# Of a core. Libraries' background threads use less.
_BUSY = 0.1
# A daemon that has not looked for longer may have been suspended, and the job with it.
_GAP_SECONDS = 2.0
# Linux's PIDFD_GET_INFO, the bit that asks for the exit, and the answer's mask and wait status.
_GET_INFO, _EXIT, _INFO = 0xC040FF0B, 8, struct.Struct("=Q52xi")


class Vigil:
    def __init__(self, ring: RingReader | None, now: float) -> None:
        self._ring = ring
        self._identity: Identity | None = None
        self.sees_process = False
        self._activity: Activity | None = None
        self._still_since, self._cpu_seconds = now, 0.0
        self._looked_at = now
        self._moved_at = self._stopped_at = -math.inf
        self._stopped_since: float | None = None
        self._sees_status = False
        self._pidfd: int | None = None
        # When the ring was let go, and the exit code if it could be read.
        self._released: tuple[float, int | None] | None = None
        self._watcher: threading.Thread | None = None

    def meet(self, identity: Identity) -> None:
        if self._identity is not None:
            return
        self._identity = identity
        self.sees_process = self.is_running()
        # The kernel shows a process's status only to those who may also follow this link.
        self._sees_status = self.sees_process and os.access(f"/proc/{identity.pid}/exe", os.F_OK)
        # One that was dead when the daemon came is old news.
        if self._ring is not None and self._ring.writer_is_alive():
            with contextlib.suppress(OSError, AttributeError):
                self._pidfd = os.pidfd_open(identity.pid) if self.sees_process else None
            self._watcher = self._ring.watch(self._on_release)

    def is_running(self) -> bool:
        return (process := self._process()) is not None and process.state != "Z"

    def presence(self, rank: int, has_ended: bool, farewell: Farewell | None, now: float) -> Presence:
        activity = self._ring.activity if self._ring else None
        if has_ended:
            return Presence(rank, activity, ending=self._ending(farewell, now))
        process = self._process() if self.sees_process else None
        is_stopped = process is not None and process.state == "T"
        self._stopped_since = (self._stopped_since or now) if is_stopped else None
        self._stopped_at = now if is_stopped else self._stopped_at
        self._still_since += max(now - self._looked_at - _GAP_SECONDS, 0)
        self._looked_at = now
        if self._activity is not None and activity != self._activity:
            self._moved_at = now
        if activity != self._activity or is_stopped:
            self._activity, self._still_since = activity, now
            self._cpu_seconds = process.cpu_seconds if process else 0.0
        still = now - self._still_since
        is_busy = process and process.cpu_seconds - self._cpu_seconds > _BUSY * still
        stopped = 0.0 if self._stopped_since is None else max(now - self._stopped_since, 1e-9)
        is_moving, awake = now - self._moved_at < 1, now - self._stopped_at
        return Presence(rank, activity, still, stopped, is_busy, is_moving=is_moving, awake_seconds=awake)

    def _ending(self, farewell: Farewell | None, now: float) -> Ending:
        if self._watcher is not None and farewell is None:
            self._watcher.join(0.05)
        if self._released is None:
            was_seen_alive = self._watcher is not None or self.sees_process
            self._released = now, None if was_seen_alive else 0
        at, code = self._released
        if farewell is None:
            return Ending(at, False, code=code)
        error = printable(farewell.error) if self._watcher or self.sees_process else ""
        return Ending(at, True, error, interrupted=farewell.interrupted)

    def _on_release(self) -> None:
        """A dying process closes its files just before its parent can reap it, and its status is there."""
        at, process = time.monotonic(), self._process() if self._sees_status else None
        status = process.wait_status if process else self._status_once_reaped()
        code = None if status is None else -(status & 0x7F) or status >> 8
        self._released = at, code
        if self._pidfd is not None:
            os.close(self._pidfd)

    def _status_once_reaped(self) -> int | None:
        """A parent that is already waiting, as a shell is, often comes first. It needs Linux 6.15."""
        if self._pidfd is None:
            return None
        try:
            mask, status = _INFO.unpack(fcntl.ioctl(self._pidfd, _GET_INFO, _INFO.pack(_EXIT, 0)))
        except OSError:
            return None
        return status if mask & _EXIT else None

    def _process(self) -> Process | None:
        """In another container the same pid is another process, with another start time."""
        process = self._identity and look_at(self._identity.pid)
        return (
            process
            if process and self._identity and abs(process.started - self._identity.started) < 2
            else None
        )
