"""A node's link to the daemon that listens. Everything goes through the backlog, and nothing waits."""

import contextlib
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Iterator

import zmq
from msgspec import Raw

from trainvitals.protocol import frames, keys
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.fanin import messages
from trainvitals_daemon.fanin.messages import Beat, Cargo, Delivery, Guidance, Receipt, Roll
from trainvitals_daemon.fanin.store import Store

# What may be on its way at once, which bounds the root's queues when all nodes catch up together.
_WINDOW_MESSAGES, _WINDOW_BYTES = 16, 1 << 20
_RESEND_SECONDS = 5.0
_SILENT_SECONDS = 10.0

_log = logging.getLogger(__name__)


class Uplink:
    def __init__(self, settings: Settings, context: zmq.Context[zmq.Socket[bytes]], backlog: Store) -> None:
        self.backlog = backlog
        self._address = settings.upstream
        self.socket = context.socket(zmq.DEALER)
        # Nothing is queued while there is no connection: it would be stale by the time it arrived.
        self.socket.immediate, self.socket.linger = True, 0
        self.socket.maxmsgsize = messages.MAX_MESSAGE_BYTES
        self.socket.heartbeat_ivl, self.socket.heartbeat_timeout, self.socket.connect_timeout = (
            2000,
            30_000,
            3000,
        )
        try:
            keys.secure_client(self.socket, settings.upstream, settings.keys)
            self.socket.connect(settings.upstream)
        except (OSError, zmq.ZMQError) as error:
            self.socket.close()
            raise UserError(f"cannot connect to {settings.upstream}: {error}") from error
        self._received = self._previous = 0
        self._unsent = deque(backlog.index)
        self._in_flight: deque[tuple[int, int]] = deque()
        self._moved_at = self._started_at = time.monotonic()
        self._heard_at = -math.inf
        self._said_silent = False

    def is_connected(self, now: float) -> bool:
        return now - self._heard_at < _SILENT_SECONDS

    def problem(self, now: float) -> str | None:
        if now - max(self._heard_at, self._started_at) < _SILENT_SECONDS:
            return None
        return f"{self._address} does not answer; it may be down or cut off, or not know this node's key"

    def has_undelivered(self) -> bool:
        return bool(self._unsent or self._in_flight)

    def post(self, cargo: Cargo) -> None:
        data = frames.encode(cargo)
        if len(data) + 256 > messages.MAX_MESSAGE_BYTES:
            self.backlog.dropped += 1
            raise frames.FrameError(
                "oversized", f"a node forwards at most {messages.MAX_MESSAGE_BYTES} bytes a step"
            )
        self._unsent.append(self.backlog.put(data))
        while self._unsent[0] not in self.backlog.index:
            self._unsent.popleft()

    def beat(self, rolls: list[Roll], now: float) -> None:
        self._send(Beat(self.backlog.id, time.time(), rolls))
        problem = self.problem(now)
        if bool(problem) != self._said_silent:
            self._said_silent = bool(problem)
            _log.warning(
                "%s", f"{problem}. Steps wait in the backlog." if problem else f"{self._address} answers"
            )

    def exchange(self, now: float) -> Iterator[Guidance]:
        """Takes what the root has said, and sends what it has room for."""
        with contextlib.suppress(zmq.Again):
            while True:
                receipt = messages.decode_receipt(self.socket.recv(zmq.DONTWAIT))
                self._settle(receipt, now)
                yield from receipt.guidance
        if self._in_flight and now - self._moved_at > _RESEND_SECONDS:
            self._rewind(now)
        while self._unsent and len(self._in_flight) < _WINDOW_MESSAGES:
            if sum(size for _, size in self._in_flight) > _WINDOW_BYTES or not self._send_next(now):
                break

    def _send_next(self, now: float) -> bool:
        number = self._unsent[0]
        if number in self.backlog.index:
            if not self.socket.poll(0, zmq.POLLOUT):
                return False
            data = self.backlog.get(number)
            previous = 0 if number == next(iter(self.backlog.index)) else self._previous
            self._send(Delivery(self.backlog.id, time.time(), number, previous, Raw(data)))
            self._moved_at = self._moved_at if self._in_flight else now
            self._in_flight.append((number, len(data)))
            self._previous = number
        self._unsent.popleft()
        return True

    def _settle(self, receipt: Receipt, now: float) -> None:
        self._heard_at = now
        is_new_root, self._received = receipt.received < self._received, receipt.received
        while self._in_flight and self._in_flight[0][0] <= self._received:
            self._in_flight.popleft()
            self._moved_at = now
        taken = itertools.takewhile(lambda number: number <= receipt.received, self.backlog.index)
        for number in set(taken).difference(receipt.pending):
            self.backlog.remove(number)
        if is_new_root or (self._unsent and self._unsent[0] <= self._received):
            self._rewind(now)

    def _rewind(self, now: float) -> None:
        self._unsent = deque(number for number in self.backlog.index if number > self._received)
        self._in_flight.clear()
        self._previous, self._moved_at = self._received, now

    def _send(self, message: Delivery | Beat) -> None:
        with contextlib.suppress(zmq.Again):
            self.socket.send(frames.encode(message), zmq.DONTWAIT)
