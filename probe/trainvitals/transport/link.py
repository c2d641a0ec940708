"""A rank's connection: every frame goes into the ring, and ZeroMQ carries it or a pointer to it."""

import contextlib
import shutil
import time
from pathlib import Path
from typing import Any, cast

import zmq

from trainvitals import notices
from trainvitals.protocol import endpoint, frames, keys
from trainvitals.protocol.ring import RingReader, RingWriter, ring_path, rings_beside

_QUEUE_BYTES = 16 << 20
_READABLE = int(zmq.POLLIN)
_FEWEST_ORPHANS, _MOST_ORPHANS = 8, 64
_EXIT_WAIT_SECONDS = 1.0
_LINGER_MILLISECONDS = 100

# If the garbage collector met a context and its open socket together, it would wait for ever.
_unclosed: "set[zmq.Socket[bytes]]" = set()


class Link:
    def __init__(
        self, address: str, process: str, ring_bytes: int, frame_bytes: int, key_folder: str = ""
    ) -> None:
        """`frame_bytes` is a typical frame's size, which bounds the queue's memory."""
        self._pointer = frames.encode(frames.Pointer(process))
        self._answered = self._daemon_reads_ring = self._dismissed = False
        self._greeted_at: int | None = None
        self.farewell_at: float | None = None
        self.ring = None
        self._changes: list[frames.Change] = []
        if (socket := endpoint.socket_path(address)) is not None:
            endpoint.prepare_folder(socket)
            self.ring = _open_ring(socket, process, ring_bytes)
        self.incidents: list[dict[str, Any]] = []
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        _unclosed.add(self._socket)
        self._socket.sndhwm = min(max(_QUEUE_BYTES // frame_bytes, 8), 1000)
        self._socket.linger = 0
        keys.secure_client(self._socket, address, key_folder)
        self._socket.connect(address)

    def needs_greeting(self) -> bool:
        """True at first, when the daemon asks, and before the last greeting leaves the ring."""
        self.listen()
        if self._greeted_at is None:
            return True
        return self.ring is not None and self.ring.end - self._greeted_at > self.ring.capacity // 3

    def take_changes(self) -> list[frames.Change]:
        self.listen()
        changes, self._changes = self._changes, []
        return changes

    def send(self, frame: frames.Frame) -> None:
        data = frames.encode(frame)
        if len(data) > frames.MAX_FRAME_BYTES:
            notices.note(f"dropped a frame over the limit of {frames.MAX_FRAME_BYTES >> 20} MiB.")
            return
        in_ring = self.ring is not None and self.ring.append(data)
        if isinstance(frame, frames.Greeting):
            self._greeted_at = self.ring.end if self.ring else 0
        elif isinstance(frame, frames.Farewell):
            self.farewell_at = time.monotonic()
        # A step's evidence can be more than the whole ring.
        in_ring &= not (isinstance(frame, frames.StepFrame) and frame.testimony)
        # A full queue drops the message; the daemon finds it in the ring, or counts the gap.
        with contextlib.suppress(zmq.Again):
            self._socket.send(self._pointer if in_ring and self._daemon_reads_ring else data, zmq.DONTWAIT)

    def can_close(self) -> bool:
        """Whether the last frames are safe, or have had their time.

        Lingering is not enough: a busy daemon discards what it has not read once the sender hangs up.
        """
        self.listen()
        in_ring = self.ring is not None and (self._daemon_reads_ring or not self._answered)
        overdue = self.farewell_at is None or time.monotonic() - self.farewell_at > _EXIT_WAIT_SECONDS
        return in_ring or self._dismissed or overdue

    def close(self, patient: bool = True) -> None:
        while patient and not self.can_close():
            self._socket.poll(20)
        self._socket.close(linger=_LINGER_MILLISECONDS * patient)
        _unclosed.discard(self._socket)
        self._context.term()
        if self.ring is not None and self._dismissed and not self._daemon_reads_ring:
            # No daemon would ever remove it.
            self.ring.path.unlink(missing_ok=True)
        self.abandon()

    def abandon(self) -> None:
        """Lets go of the ring, and so of its lock. All that a forked child may do."""
        if self.ring is not None:
            self.ring.close()
            self.ring = None

    def listen(self) -> None:
        while cast(int, self._socket.get(zmq.EVENTS)) & _READABLE:
            with contextlib.suppress(frames.FrameError):
                directions = frames.decode_directions(self._socket.recv(zmq.DONTWAIT))
                self._answered, self._daemon_reads_ring = True, directions.reads_ring
                self._dismissed, self.incidents = directions.heard_farewell, directions.incidents
                self._changes = directions.changes or self._changes
                for line in directions.lines:
                    notices.say(line)
                if directions.needs_greeting:
                    self._greeted_at = None


def _open_ring(socket: Path, process: str, ring_bytes: int) -> RingWriter | None:
    if not ring_bytes:
        return None
    _remove_old_orphans(socket, ring_bytes)
    try:
        ring = RingWriter(ring_path(socket, process), ring_bytes)
    except OSError as error:
        notices.note(f"no ring in {socket.parent} ({error.strerror}); using the socket alone.")
        return None
    # If that fails, the daemon cannot open it and asks for whole frames.
    with contextlib.suppress(OSError):
        ring.share_with((socket if socket.exists() else socket.parent).stat().st_uid)
    return ring


def _remove_old_orphans(socket: Path, ring_bytes: int) -> None:
    """Rings of ended ranks wait for a daemon. Without one they get an eighth of shared memory."""
    orphans = []
    for path in rings_beside(socket).values():
        with contextlib.suppress(OSError), contextlib.closing(RingReader(path)) as ring:
            if not ring.writer_is_alive():
                orphans.append((path.stat().st_mtime, path))
    room = shutil.disk_usage(socket.parent).total // 8 // ring_bytes
    for _, path in sorted(orphans)[: -min(max(room, _FEWEST_ORPHANS), _MOST_ORPHANS)]:
        with contextlib.suppress(OSError):
            path.unlink()
