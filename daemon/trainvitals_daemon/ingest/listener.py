"""The daemon's sockets."""

import contextlib
import fcntl
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import zmq

from trainvitals.protocol import endpoint, keys
from trainvitals.protocol.frames import MAX_FRAME_BYTES
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.ingest.access import AllowList, uid_of

# Frames up to this size are received, counted and dropped. ZeroMQ cuts off the sender of a larger one.
_HARD_LIMIT_BYTES = 4 * MAX_FRAME_BYTES
_QUEUED_PER_SENDER = 16
_BATCH, _BATCH_BYTES = 256, 32 << 20


class Received(NamedTuple):
    # The way back to its sender.
    route: bytes
    data: bytes
    # None for a sender with an accepted key.
    uid: int | None


class Listener:
    def __init__(
        self, address: str, settings: Settings, context: zmq.Context[zmq.Socket[bytes]], allowed: AllowList
    ) -> None:
        """With `keys`, the context must already have its authenticator."""
        self.path = endpoint.socket_path(address)
        self._allowed = allowed if self.path is None and settings.keys else None
        with contextlib.ExitStack() as stack:
            try:
                if self.path is not None:
                    stack.enter_context(_claim(self.path, address))
                self.socket = context.socket(zmq.ROUTER)
                stack.callback(self.socket.close, linger=200)
                self.socket.maxmsgsize, self.socket.rcvhwm = _HARD_LIMIT_BYTES, _QUEUED_PER_SENDER
                self.socket.ipv6, self.socket.backlog, self.socket.tcp_keepalive = "[" in address, 4096, 1
                if self._allowed:
                    keys.use_secret(self.socket, Path(settings.keys).expanduser() / f"{keys.ROOT}.key_secret")
                    self.socket.curve_server = True
                # The socket must never be open to others, not even until a chmod.
                mask = os.umask(0o117 if settings.shared else 0o177)
                try:
                    self.socket.bind(_resolved(address))
                finally:
                    os.umask(mask)
            except (OSError, zmq.ZMQError) as error:
                raise UserError(f"cannot listen on {address}: {error.strerror or error}") from error
            self.close = stack.pop_all().close

    def receive(self) -> Iterator[Received]:
        """A bounded batch of what has come."""
        size = 0
        with contextlib.suppress(zmq.Again):
            for _ in range(_BATCH):
                route, first, *rest = self.socket.recv_multipart(zmq.DONTWAIT, copy=False)
                # The authenticator names a peer by its key.
                if self._allowed is None or self._allowed.still_admits(str(first.get("User-Id")).encode()):
                    uid = None if self._allowed else uid_of(first, route.bytes)
                    yield Received(route.bytes, b"" if rest else first.bytes, uid)
                if (size := size + len(first)) > _BATCH_BYTES:
                    return

    def reply(self, route: bytes, data: bytes) -> None:
        """A ROUTER drops what it cannot deliver, and so never blocks."""
        self.socket.send_multipart([route, data])


def _resolved(address: str) -> str:
    """ZeroMQ binds to addresses, not to hosts' names."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    return (
        f"tcp://{socket.gethostbyname(host)}:{port}"
        if address.startswith("tcp://") and "[" not in host
        else address
    )


@contextlib.contextmanager
def _claim(path: Path, address: str) -> Iterator[None]:
    """A second bind would silently take an ipc:// endpoint over, or delete whatever file is there."""
    endpoint.prepare_folder(path)
    if path.exists() and not path.is_socket():
        raise UserError(f"cannot listen on {address}: that is not a socket")
    lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another daemon is already listening on {address}") from None
        yield
        path.unlink(missing_ok=True)
    finally:
        os.close(lock)
