"""One trainer process: its ring, its manifest, and which of its frames have been seen."""

import contextlib
import zlib
from collections import deque
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from trainvitals.protocol.frames import MAX_ENTRIES, Entry, Farewell, FrameError, Greeting, StepFrame
from trainvitals.protocol.ring import RingReader, ring_path
from trainvitals_daemon.detectors.presence import Presence
from trainvitals_daemon.ingest.vigil import Vigil
from trainvitals_daemon.merge.index import COLUMNS
from trainvitals_daemon.merge.partial import entries_needed

MAX_MESSAGES_PER_SECOND = 5000
_BURST = 4 * MAX_MESSAGES_PER_SECOND
_MAX_PARKED_BYTES = 16 << 20
# A sequence number this far behind the newest is taken to be lost.
_REORDER_WINDOW = 4096
_SILENCE_SECONDS = 3600
_UNGREETED_SECONDS = 600
_entries: msgspec.msgpack.Decoder[list[Entry]] = msgspec.msgpack.Decoder(
    Annotated[list[Entry], msgspec.Meta(max_length=MAX_ENTRIES)]
)


class Peer:
    def __init__(self, process: str, socket: Path | None, uid: int | None, now: float) -> None:
        self.process = process
        self.ring: RingReader | None = None
        if socket is not None:
            with contextlib.suppress(OSError):
                self.ring = RingReader(ring_path(socket, process))
        # None for a process that has shown a key.
        self.uid = self.ring.owner if self.ring else uid
        self.route: bytes | None = None
        self.greeting: Greeting | None = None
        self.manifest = np.empty((0, COLUMNS), np.int64)
        self._listed: tuple[int, int] | None = None
        self._heard_at = now
        self.farewell: Farewell | None = None
        self.ended = False
        self._allowance = float(_BURST)
        # Sequence numbers and steps of the frames that are not yet in the archive.
        self.unarchived: deque[tuple[int, int]] = deque()
        self._parked: deque[StepFrame] = deque()
        self._parked_bytes = 0
        self._newest = self._newest_at_last_count = self.ring.archived if self.ring else 0
        self._gaps: set[int] = set()
        self._lost = 0
        self._vigil = Vigil(self.ring, now)

    @property
    def needs_greeting(self) -> bool:
        return self.greeting is None or bool(self._parked)

    def may_speak(self, now: float) -> bool:
        """What it may not say on the socket is still found in its ring."""
        earned = (now - self._heard_at) * MAX_MESSAGES_PER_SECOND
        self._allowance, self._heard_at = min(self._allowance + earned, _BURST), now
        allowed = self._allowance >= 1
        self._allowance -= allowed
        return allowed

    def has_ended(self, _now: float) -> bool:
        return self.ended

    def presence(self, now: float) -> Presence:
        assert self.greeting is not None
        return self._vigil.presence(self.greeting.identity.rank, self.ended, self.farewell, now)

    def is_new(self, sequence: int) -> bool:
        """A frame may come through both the ring and the socket, in either order."""
        if sequence <= self._newest:
            is_gap = sequence in self._gaps
            self._gaps.discard(sequence)
            return is_gap
        horizon = sequence - _REORDER_WINDOW
        self._lost += max(horizon - self._newest - 1, 0)
        self._gaps.update(range(max(self._newest + 1, horizon), sequence))
        self._newest = sequence
        if len(self._gaps) > 2 * _REORDER_WINDOW:
            self._give_up(below=horizon)
        return True

    def take_lost(self) -> int:
        """Frames given up on since the last call. A gap gets from one call to the next to fill."""
        self._give_up(below=self._newest if self.ended else self._newest_at_last_count)
        self._newest_at_last_count = self._newest
        if self.ended:
            self._lost += len(self._parked)
            self._parked.clear()
        lost, self._lost = self._lost, 0
        return lost

    def new_entries(self, greeting: Greeting) -> list[Entry]:
        """Raises FrameError."""
        if (len(greeting.entries), zlib.crc32(greeting.entries)) == self._listed:
            return []
        try:
            return _entries.decode(greeting.entries)[len(self.manifest) :]
        except ValueError as error:
            raise FrameError("malformed", str(error)) from error

    def greet(self, greeting: Greeting) -> None:
        self._listed = len(greeting.entries), zlib.crc32(greeting.entries)
        self.greeting = msgspec.structs.replace(greeting, entries=msgspec.Raw())
        self._vigil.meet(greeting.identity)

    def park(self, frame: StepFrame) -> None:
        self._parked.append(frame)
        self._parked_bytes += frame.size()
        while self._parked_bytes > _MAX_PARKED_BYTES and len(self._parked) > 1:
            self._parked_bytes -= self._parked.popleft().size()
            self._lost += 1

    def next_explained(self) -> StepFrame | None:
        """The oldest parked frame, if the manifest now covers it."""
        if not self._parked or self.greeting is None or entries_needed(self._parked[0]) > len(self.manifest):
            return None
        self._parked_bytes -= self._parked[0].size()
        return self._parked.popleft()

    def is_gone(self, now: float) -> bool:
        if self.farewell is not None:
            return True
        if self.ring is not None:
            return not self.ring.writer_is_alive()
        if self._vigil.sees_process:
            return not self._vigil.is_running()
        return now - self._heard_at > (_SILENCE_SECONDS if self.greeting else _UNGREETED_SECONDS)

    def acknowledge(self, sequence: int) -> None:
        if self.ring is not None:
            with contextlib.suppress(OSError):
                self.ring.archived = sequence

    def close(self, remove_ring: bool) -> None:
        if self.ring is not None:
            self.ring.close()
            if remove_ring:
                with contextlib.suppress(OSError):
                    self.ring.path.unlink()
            self.ring = None

    def _give_up(self, below: int) -> None:
        expired = {sequence for sequence in self._gaps if sequence < below}
        self._gaps -= expired
        self._lost += len(expired)
