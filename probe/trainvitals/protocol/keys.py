"""CURVE keys, as `trainvitals keygen` leaves them in a folder."""

from pathlib import Path

import zmq

ROOT, NODE = "root", "node"


def load(path: Path) -> tuple[bytes, bytes | None]:
    """The public key, and the secret one if the file has it. Raises OSError."""
    # Only a trainer that uses keys pays for this import.
    from zmq.auth.certs import load_certificate

    try:
        public, secret = load_certificate(path)
        if any(len(key) != 40 for key in (public, secret or public)):
            raise ValueError("a key has 40 characters")
    except ValueError as error:
        raise OSError(f"{path} is not a key from `trainvitals keygen`") from error
    return public, secret


def secure_client(socket: "zmq.Socket[bytes]", address: str, keys: str) -> None:
    """Before it connects. A folder with several secret keys gives the nodes' own, and the root's last."""
    socket.ipv6 = "[" in address
    if keys and address.startswith("tcp://"):
        folder = Path(keys).expanduser()
        secrets = sorted(folder.glob("*.key_secret"), key=lambda it: (it.stem != NODE, it.stem == ROOT, it))
        socket.curve_serverkey = load(folder / f"{ROOT}.key")[0]
        use_secret(socket, secrets[0] if secrets else folder / f"{NODE}.key_secret")


def use_secret(socket: "zmq.Socket[bytes]", path: Path) -> None:
    public, secret = load(path)
    if secret is None:
        raise OSError(f"{path} holds no secret key")
    socket.curve_publickey, socket.curve_secretkey = public, secret
