"""Where ranks and their daemon meet."""

import ipaddress
import os
import stat
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

SYSTEM_SOCKET = Path("/run/trainvitals/daemon.sock")
_MAX_SOCKET_PATH_BYTES = 107


def private_folder() -> Path:
    """The same for all of a user's sessions and batch jobs, which XDG_RUNTIME_DIR is not."""
    shared_memory = Path("/dev/shm")
    base = shared_memory if shared_memory.is_dir() else Path(tempfile.gettempdir())
    return base / f"trainvitals-{os.geteuid()}"


def default_endpoint() -> str:
    socket = SYSTEM_SOCKET if os.access(SYSTEM_SOCKET, os.W_OK) else private_folder() / "daemon.sock"
    return f"ipc://{socket}"


def socket_path(endpoint: str) -> Path | None:
    """None for a TCP endpoint."""
    return Path(endpoint.removeprefix("ipc://")) if endpoint.startswith("ipc://") else None


def normalise(endpoint: str) -> str:
    """The form that ZeroMQ takes. Raises ValueError, saying what is wrong."""
    scheme, _, address = endpoint.partition("://")
    if scheme.lower() == "ipc" and address:
        path = Path(address).expanduser().absolute()
        if len(os.fsencode(path)) > _MAX_SOCKET_PATH_BYTES:
            raise ValueError(f"a socket's full path can have at most {_MAX_SOCKET_PATH_BYTES} bytes")
        return f"ipc://{path}"
    if scheme.lower() != "tcp":
        raise ValueError("expected ipc://PATH or tcp://HOST:PORT")
    return normalise_tcp(endpoint)


def normalise_tcp(address: str) -> str:
    parts = urlsplit(address if "://" in address else f"tcp://{address}")
    if parts.scheme != "tcp" or not (parts.hostname and parts.port) or parts.path.strip("/"):
        raise ValueError("expected tcp://HOST:PORT")
    host = {"localhost": "127.0.0.1", "*": "0.0.0.0"}.get(parts.hostname, parts.hostname)
    return f"tcp://[{host}]:{parts.port}" if ":" in host else f"tcp://{host}:{parts.port}"


def leaves_the_host(endpoint: str) -> bool:
    """Any name but localhost may."""
    try:
        return (
            endpoint.startswith("tcp://")
            and not ipaddress.ip_address(urlsplit(endpoint).hostname or "").is_loopback
        )
    except ValueError:
        return True


def prepare_folder(socket: Path) -> None:
    """Creates the socket's folder. Raises OSError if the private one belongs to someone else."""
    private = private_folder()
    if socket.is_relative_to(private):
        private.mkdir(mode=0o700, exist_ok=True)
        status = private.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise PermissionError(f"{private} must be a folder that only this user can open")
    socket.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
