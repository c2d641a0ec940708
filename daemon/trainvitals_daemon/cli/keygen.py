"""`trainvitals keygen`."""

import os
import re
from pathlib import Path

import zmq.auth

from trainvitals.protocol.keys import NODE, ROOT
from trainvitals_daemon.errors import UserError


def make_keys(folder: Path, name: str | None) -> str:
    """Returns what to do with them."""
    if name is not None and not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name):
        raise UserError(f"a key's name is letters, digits, _ and -, not {name!r}")
    names = [ROOT, NODE] if name is None else [name]
    if taken := [path for each in names for path in sorted(folder.glob(f"{each}.key*"))]:
        raise UserError(f"{taken[0]} exists, and no key is ever overwritten; --name adds another")
    mask = os.umask(0o077)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for each in names:
            zmq.auth.create_certificates(folder, each)
    finally:
        os.umask(mask)
    return (
        f"Wrote {' and '.join(f'{each}.key[_secret]' for each in names)} in {folder}.\n"
        f"The daemon that listens needs {ROOT}.key_secret, and accepts each NAME.key beside it.\n"
        f"One that connects needs {ROOT}.key and {names[-1]}.key_secret. Give each its folder as --keys."
    )
