"""Who is at the other end of a connection."""

import contextlib
import ipaddress
import os
import socket
import sys
from functools import lru_cache
from pathlib import Path

import zmq

from trainvitals.protocol import keys


def is_privileged(uid: int | None) -> bool:
    """These could write to the archive anyway. None is a peer with an accepted key."""
    return uid in (None, 0, os.geteuid())


def may_act_for(uid: int | None, owner: int | None) -> bool:
    return uid == owner or is_privileged(uid)


class AllowList:
    """Every NAME.key in the folder. A key can be added or withdrawn at any time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[bytes, Path] = {}
        self.refused = 0

    def callback(self, _domain: str, key: bytes) -> bool:
        """For ZeroMQ's authenticator, which asks only when a connection opens."""
        with contextlib.suppress(OSError):
            for path in self._folder.glob("*.key"):
                with contextlib.suppress(OSError):
                    if keys.load(path)[0] == key:
                        self._files[key] = path
                        return True
        self.refused += 1
        return False

    def still_admits(self, key: bytes) -> bool:
        """A folder that cannot be read for a moment withdraws nothing."""
        try:
            self._files[key].stat()
        except OSError as error:
            return not isinstance(error, FileNotFoundError) or self.callback("", key)
        return True


def uid_of(message: zmq.Frame, route: bytes) -> int:
    """As the kernel says, for a local connection. -1 if it has already been closed."""
    address = str(message.get("Peer-Address"))
    # For ipc://, ZeroMQ appends the user, the group and the process.
    if address.startswith(("localhost:", ":")) and address.count(":") == 3:
        return int(address.split(":")[1])
    return _owner_of_connection(int(message.get(zmq.SRCFD)), route)


@lru_cache(maxsize=8192)
def _owner_of_connection(descriptor: int, _route: bytes) -> int:
    try:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            ends = [_as_in_proc(*end[:2]) for end in (connection.getpeername(), connection.getsockname())]
        table = Path("/proc/net/tcp6" if len(ends[0]) > len("00000000:0000") else "/proc/net/tcp").read_text()
    except (OSError, ValueError):
        return -1
    # A socket that its process has closed has no inode, and shows as root's.
    rows = (
        fields for fields in map(str.split, table.splitlines()) if fields[1:3] == ends and fields[9] != "0"
    )
    return next((int(fields[7]) for fields in rows), -1)


def _as_in_proc(host: str, port: int) -> str:
    packed = ipaddress.ip_address(host).packed
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return f"{''.join(f'{word:08X}' for word in words)}:{port:04X}"
