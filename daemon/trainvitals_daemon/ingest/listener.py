"""The daemon's socket."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

import zmq

from trainvitals.protocol import endpoint
from trainvitals.protocol.frames import MAX_FRAME_BYTES
from trainvitals_daemon.errors import UserError

# Frames up to this size are received, counted and dropped. ZeroMQ cuts off the sender of a larger one.
_HARD_LIMIT_BYTES = 4 * MAX_FRAME_BYTES
_BATCH = 256


class Listener:
    def __init__(self, address: str) -> None:
        self.path = endpoint.socket_path(address)
        with contextlib.ExitStack() as stack:
            try:
                if self.path is not None:
                    stack.enter_context(_claim(self.path, address))
                self._socket = stack.enter_context(zmq.Context()).socket(zmq.ROUTER)
                stack.callback(self._socket.close, linger=200)
                self._socket.maxmsgsize = _HARD_LIMIT_BYTES
                self._socket.rcvhwm = 128
                # The socket must never be open to others, not even until a chmod.
                mask = os.umask(0o177)
                try:
                    self._socket.bind(address)
                finally:
                    os.umask(mask)
            except (OSError, zmq.ZMQError) as error:
                raise UserError(f"cannot listen on {address}: {error.strerror or error}") from error
            self.close = stack.pop_all().close

    def receive(self, timeout_seconds: float) -> Iterator[tuple[bytes, bytes]]:
        """A bounded batch of messages, each with the route back to its sender."""
        if self._socket.poll(int(timeout_seconds * 1000)):
            with contextlib.suppress(zmq.Again):
                for _ in range(_BATCH):
                    route, *parts = self._socket.recv_multipart(zmq.DONTWAIT)
                    yield route, parts[0] if len(parts) == 1 else b""

    def reply(self, route: bytes, data: bytes) -> None:
        """A ROUTER drops what it cannot deliver, and so never blocks."""
        self._socket.send_multipart([route, data])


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
