"""What daemons say to each other: msgpack behind a version, like a rank's frames."""

from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec
from msgspec import Meta, Raw, Struct

from trainvitals.protocol import frames
from trainvitals.protocol.frames import Change, Identity, Name, Natural, Place, ProcessId, Query, StepFrame
from trainvitals.protocol.selection import Selection
from trainvitals_daemon.detectors.presence import Presence

MAX_MESSAGE_BYTES = 64 << 20
_PER_RANK = Meta(max_length=frames.MAX_RANKS)


class Carried(NamedTuple):
    frame: StepFrame
    # By the frame's entry ids: TensorIndex.register's columns as int32, with tensors numbered as in `names`.
    manifest: bytes
    # Whether tensors were taken out of it, or it is the one that holds those.
    was_compacted: bool
    is_carrier: bool


class Member(Struct, array_like=True):
    identity: Identity
    place: Place
    # Its position among the parcel's.
    selection: Natural
    frames: Annotated[list[Carried], Meta(min_length=1, max_length=4096)]


class Parcel(Struct, tag=True):
    """Frames of one step. It explains itself, so that any daemon can read it at any later time."""

    step: Natural
    # Entries, compressed.
    names: bytes
    selections: Annotated[list[Selection], _PER_RANK]
    members: Annotated[list[Member], Meta(min_length=1, max_length=frames.MAX_RANKS)]


class Sighting(Struct, array_like=True):
    process: ProcessId
    # Its `ending.at` counts from when the roll was made.
    presence: Presence


class Roll(Struct, tag=True):
    """How an attempt's ranks on one node are doing. The last one is `closing`, and waits in the backlog."""

    sightings: Annotated[list[Sighting], Meta(min_length=1, max_length=frames.MAX_RANKS)]
    made_at: frames.Timestamp
    notes: Annotated[list[str], Meta(max_length=256)] = []
    fixed: Annotated[list[Name], Meta(max_length=256)] = []
    lost: Natural = 0
    failures: Natural = 0
    closing: bool = False


class Delivery(Struct, tag=True):
    """A Parcel or a closing Roll from the backlog. `previous` is the one before it there, or 0."""

    node: ProcessId
    sent_at: frames.Timestamp
    number: Natural
    previous: Natural
    cargo: Raw


class Beat(Struct, tag=True):
    node: ProcessId
    sent_at: frames.Timestamp
    rolls: Annotated[list[Roll], Meta(max_length=1024)]


class Guidance(Struct):
    """For the attempt that this process belongs to."""

    process: ProcessId
    changes: list[Change]
    incidents: list[dict[str, Any]]
    # Numbered, so that a repeat is not printed again.
    lines: list[tuple[int, str]]


class Receipt(Struct):
    """The node may forget all up to `received` but those `pending`, which a restarted root would need."""

    received: Natural
    pending: list[Natural]
    guidance: list[Guidance]


Cargo: TypeAlias = Parcel | Roll
Upward: TypeAlias = Delivery | Beat | Query

_upward: msgspec.msgpack.Decoder[Upward] = msgspec.msgpack.Decoder(Upward)
_cargo: msgspec.msgpack.Decoder[Cargo] = msgspec.msgpack.Decoder(Cargo)
_receipt = msgspec.msgpack.Decoder(Receipt)


def decode_upward(data: bytes) -> Upward:
    return frames.decode_with(_upward, data, MAX_MESSAGE_BYTES)


def decode_cargo(data: bytes | Raw) -> Cargo:
    return frames.decode_with(_cargo, data, MAX_MESSAGE_BYTES)


def decode_receipt(data: bytes) -> Receipt:
    return frames.decode_with(_receipt, data, MAX_MESSAGE_BYTES)
