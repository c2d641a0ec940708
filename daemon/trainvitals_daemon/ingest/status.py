"""What a daemon says about itself, for `doctor` and `run`."""

import hashlib
import os
from typing import Literal

import msgspec
import zmq
from msgspec import Struct

from trainvitals.protocol import endpoint, frames, keys
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.errors import UserError


class RankStatus(Struct):
    rank: int
    # From its ring.
    step: int | None
    phase: str | None


class AttemptStatus(Struct):
    run: str
    attempt: int
    folder: str
    ticket: str
    world_size: int
    live_ranks: list[RankStatus]
    steps: int
    frames_lost: int
    notes: list[str]
    finished: bool
    # To a root, which has the incidents.
    forwards: bool
    open_incidents: list[str] = []


class Status(Struct):
    archive: str
    metrics: str
    problem: str | None
    rejected: dict[str, int]
    attempts: list[AttemptStatus]
    role: Literal["alone", "root", "node"] = "alone"
    # From `alerting_digests`, for those who could read the daemon's settings anyway.
    alerting: dict[str, str] = {}
    # In answer to a request: the step from which it holds, or why it does not.
    granted_from: int | None = None
    refusal: str | None = None


def alerting_digests(settings: Settings) -> dict[str, str]:
    """Of the settings for alerts that only a daemon reads. A webhook's address is a secret."""
    keys = ("webhook", "alertmanager", "grafana", "hang_seconds", "incident_signals")
    return {key: hashlib.sha256(repr(getattr(settings, key)).encode()).hexdigest() for key in keys}


def daemons(address: str, key_folder: str = "") -> dict[str, Status]:
    """Those that answer, by address. The default one also stands for each that `trainvitals run` started."""
    own = [f"ipc://{path}" for path in sorted(endpoint.private_folder().glob("run-*/daemon.sock"))]
    addresses = (address, *(own if address == endpoint.default_endpoint() else ()))
    return {
        address: status
        for address in addresses
        if (status := ask(address, 2, key_folder=key_folder)) is not None
    }


def ask(
    address: str,
    timeout_seconds: float,
    finished_ticket: str = "",
    request: frames.Request | None = None,
    key_folder: str = "",
) -> Status | None:
    """None if no daemon answers."""
    path = endpoint.socket_path(address)
    if path is not None and not (os.access(path, os.W_OK) and path.is_socket()):
        return None
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        keys.secure_client(socket, address, key_folder)
        socket.connect(address)
        socket.send(frames.encode(frames.Query(finished_ticket, request)))
        if not socket.poll(int(timeout_seconds * 1000)):
            return None
        try:
            return msgspec.msgpack.decode(socket.recv(), type=Status)
        except msgspec.DecodeError as error:
            raise UserError(f"what listens on {address} is not a daemon of this release") from error
