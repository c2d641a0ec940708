"""The messages between a rank and its daemon: msgpack around packed arrays, behind a version."""

from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from trainvitals.protocol import summary
from trainvitals.protocol.proofs import Testimony
from trainvitals.protocol.selection import MAX_RANKS as MAX_RANKS
from trainvitals.protocol.selection import Selection

VERSION = 1
MAX_FRAME_BYTES = 16 << 20
MAX_ENTRIES = 1 << 17
MAX_NAME_LENGTH = 256
MAX_STEP = (1 << 53) - 1
MAX_LOGGED_NAMES = 1024
MAX_VALUES = 1 << 16
MAX_SAMPLE_IDS = 1 << 18

NO_CYCLE = -1
NO_STAGE = -1
POOLED = -1

_T = TypeVar("_T")
# Lists are limited before their items are made, so that a frame cannot unfold to many times its size.
_FEW, _MANY = Meta(max_length=1024), Meta(max_length=MAX_ENTRIES)

Name: TypeAlias = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
Rank: TypeAlias = Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
RankCount: TypeAlias = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Stage: TypeAlias = Annotated[int, Meta(ge=NO_STAGE, lt=MAX_RANKS)]
EntryId: TypeAlias = Annotated[int, Meta(ge=0, lt=MAX_ENTRIES)]
Natural: TypeAlias = Annotated[int, Meta(ge=0, le=MAX_STEP)]
Timestamp: TypeAlias = Annotated[float, Meta(ge=0, le=1e11)]
ProcessId: TypeAlias = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
# A signal names a folder of the archive.
SignalName: TypeAlias = Annotated[str, Meta(pattern=r"\A[a-z][a-z0-9_]{0,63}\Z")]
StepSource: TypeAlias = Literal["set_step", "framework", "optimizer", "guess"]


class Position(NamedTuple):
    """Where in a stack of blocks something lies."""

    stack: Name = ""
    # Among the blocks of that stack that its stage holds.
    depth: EntryId = 0
    # attn, mlp or moe; a block's second part of a kind is attn2 and so on.
    part: Name = ""


class Entry(NamedTuple):
    """What one record describes. Ranks that give the same `shard` of a tensor hold replicas."""

    signal: SignalName
    name: Name
    cycle: Annotated[int, Meta(ge=NO_CYCLE, lt=MAX_ENTRIES)] = NO_CYCLE
    stage: Stage = NO_STAGE
    shard: Rank = 0
    # How many shards make the whole. 0 pools whichever ranks and calls produced the tensor.
    shards: Annotated[int, Meta(ge=0, le=MAX_RANKS)] = 1
    # A plain tensor on tensor-parallel peers: a replica if they agree, else a piece each.
    maybe_split: bool = False
    # The block that it belongs to; a parameter outside every block has its own module here.
    layer: Name = ""
    position: Position = Position()
    # The whole tensor's elements, where the record describes only a sample of them.
    sampled_from: Natural = 0
    micro_batch: Annotated[int, Meta(ge=POOLED, lt=MAX_ENTRIES)] = POOLED


class Identity(Struct, frozen=True):
    """Who a rank is. All ranks of one launch compute the same `launch` without talking."""

    launch: ProcessId
    # How often the job has gone back to an earlier step without restarting.
    rollbacks: Natural
    run: Name
    # False when `run` is only a stem, to which the daemon adds the time.
    named: bool
    rank: Rank
    world_size: RankCount
    local_world_size: RankCount
    host: Name
    pid: Natural
    started: Timestamp
    joined: Timestamp
    interval: Annotated[int, Meta(ge=1, le=MAX_STEP)]
    step_source: StepSource
    # Steps before this one were numbered by a guess, whatever the source is now.
    numbered_from: Natural = 0
    # Set by `trainvitals run`, so that it can tell its own ranks on a shared daemon.
    ticket: Name = ""
    # The daemon puts in what the kernel says, unless the rank has shown a key.
    uid: Annotated[int, Meta(ge=-1, lt=1 << 32)] = -1

    def __post_init__(self) -> None:
        if self.rank >= self.world_size:
            raise ValueError("a rank outside its world")


class Place(Struct, frozen=True):
    """A rank's place in the parallel layout."""

    # Ranks that are fed the same samples share it.
    data_index: Rank = 0
    data_ranks: RankCount = 1
    stages: Annotated[tuple[Stage, ...], _FEW] = (NO_STAGE,)
    stage_count: RankCount = 1
    # Whether every rank of a stage is known to hold a part of the same parameters.
    uniform: bool = True
    device: Name = ""


class Greeting(Struct, tag=True):
    """The manifest. Entries only ever grow, so a later greeting also explains earlier steps."""

    process: ProcessId
    sequence: Natural
    identity: Identity
    place: Place
    # A list of Entry. Most greetings repeat it, so it is decoded only when it has changed.
    entries: msgspec.Raw
    notes: Annotated[list[str], _FEW] = []
    failed_parts: Annotated[list[Name], _FEW] = []
    selection: Selection = Selection()
    # The serial number of the last Change heard.
    heard: Natural = 0
    # The signals that cannot be turned on, and the settings that cannot change, without recompiling.
    fixed: Annotated[list[Name], _FEW] = []


class Rate(NamedTuple):
    group: Natural
    elements: Natural
    # None for a group whose optimizer did not step.
    value: float | None


class Clip(NamedTuple):
    """One call of a clipper. With several `shards`, `norm` is this rank's part of an L2 norm."""

    threshold: float
    norm: float | None
    shard: Rank = 0
    shards: RankCount = 1


class Logged(NamedTuple):
    total: float | Annotated[list[float], Meta(max_length=MAX_VALUES)]
    calls: Annotated[int, Meta(ge=1, le=MAX_STEP)]


class Summand(NamedTuple):
    """One term of a gradient that exists only as a sum over ranks."""

    entry: EntryId
    term: Rank
    terms: RankCount
    values: bytes


class Witness(NamedTuple):
    """A few elements of one gradient, as backward left them and as the optimizer got them."""

    entry: EntryId
    before: bytes
    after: bytes


class LateRead(NamedTuple):
    """Gradients that could be read only at the optimizer, after any hand-written clipping."""

    entries: bytes
    witnesses: Annotated[list[Witness], Meta(max_length=64)]
    reduced_by_hand: bool
    # Gradients were cleared between backward calls, so they need not resemble the last one's.
    assembled_by_hand: bool = False


class Vector(NamedTuple):
    """What a signal has to say of one entry, where a record cannot hold it."""

    entry: Natural
    values: bytes
    # Packed as float32.
    single: bool = False

    def floats(self) -> summary.Floats:
        return np.frombuffer(self.values, "<f4" if self.single else "<f8").astype(np.float64)


class Phases(NamedTuple):
    """Seconds."""

    data: float
    forward: float
    backward: float
    optimizer: float
    waiting: float


# How many of them, from the first, are a rank's own work.
OWN_PHASES = Phases._fields.index("waiting")


class StepFrame(Struct, tag=True, omit_defaults=True):
    """One rank's share of a step. Several optimizers, or logging afterwards, give a step several."""

    process: ProcessId
    sequence: Natural
    step: Natural
    time: Timestamp
    # No further optimizer is expected in this step.
    final: bool = False
    # In the order in which they were first computed.
    entries: bytes = b""
    records: bytes = b""
    # The signals that were taken in full.
    signals: Annotated[list[SignalName], _FEW] = []
    # By entry, in a step of several forwards: the first that was not finite, else the largest; or -1.
    micro_batches: bytes = b""
    loss: float | None = None
    tokens: float | None = None
    seconds: float | None = None
    # None in a frame that no optimizer step ended.
    skipped: bool | None = None
    # Which optimizer sets the pace. Another one means another phase of training.
    lead: Natural | None = None
    rates: Annotated[list[Rate], _MANY] = []
    clips: Annotated[list[Clip], _FEW] = []
    grad_divisor: float | None = None
    logged: Annotated[dict[Name, Logged], Meta(max_length=MAX_LOGGED_NAMES)] = {}
    sample_ids: Annotated[list[int | str], Meta(max_length=MAX_SAMPLE_IDS)] = []
    summands: Annotated[list[Summand], _MANY] = []
    late_reads: Annotated[list[LateRead], _FEW] = []
    vectors: Annotated[list[Vector], _MANY] = []
    phases: Phases | None = None
    # The compiler ran, so the times say little.
    compiled: bool = False
    peak_memory: Natural | None = None
    batch_fingerprint: Natural | None = None
    # Entries of `param`, and their checksums as floats.
    fingerprinted: bytes = b""
    fingerprints: bytes = b""
    # Once in a process whose optimizer began without state: the step at which it began.
    fresh_state_at: Natural | None = None
    testimony: Testimony | None = None

    def size(self) -> int:
        """Roughly the bytes that it holds in memory."""
        packed: list[Summand | Vector] = [*self.summands, *self.vectors]
        listed = len(self.sample_ids) + sum(int(np.size(it.total)) for it in self.logged.values())
        arrays = len(self.records) + 3 * len(self.fingerprints) + sum(200 + len(it.values) for it in packed)
        return 2048 + 64 * listed + arrays + (self.testimony.size() if self.testimony else 0)


class Farewell(Struct, tag=True):
    process: ProcessId
    sequence: Natural
    # The class of the exception that is ending the process.
    error: Name = ""
    # By Ctrl-C.
    interrupted: bool = False


class Pointer(Struct, tag=True):
    """There is something new in this process's ring."""

    process: ProcessId


class Change(Struct, frozen=True):
    """Other settings from a step on, or further signals up to `last_step`."""

    serial: Natural
    first_step: Natural
    settings: dict[str, Any] = {}
    extra_signals: tuple[SignalName, ...] = ()
    last_step: Natural = 0


class Request(Struct, frozen=True):
    """`trainvitals set`. Without a step, the daemon picks one that the ranks will hear of in time."""

    run: str
    first_step: Natural | None
    settings: Annotated[dict[Name, Annotated[str, Meta(max_length=MAX_VALUES)]], _FEW]


class Query(Struct, tag=True):
    """Asks a daemon for its status. Ranks that hold `finished_ticket` are known to have exited."""

    finished_ticket: Name = ""
    request: Request | None = None


class Directions(Struct, tag=True):
    """The daemon's answer to a rank: where to send frames, and what it has yet to say or hear."""

    reads_ring: bool
    needs_greeting: bool
    heard_farewell: bool = False
    changes: list[Change] = []
    # Rows of `alerts`: those still open.
    incidents: list[dict[str, Any]] = []
    # For the trainer's standard error.
    lines: list[str] = []


Frame: TypeAlias = Greeting | StepFrame | Farewell
Message: TypeAlias = Frame | Pointer | Query
Refusal: TypeAlias = Literal[
    "malformed", "oversized", "unknown_version", "over_limit", "forbidden", "unknown_key"
]


class FrameError(ValueError):
    def __init__(self, reason: Refusal, detail: str) -> None:
        super().__init__(f"{reason} frame: {detail}")
        self.reason = reason


_encoder = msgspec.msgpack.Encoder()
_envelope = msgspec.msgpack.Decoder(tuple[int, msgspec.Raw])
_messages: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)
_directions = msgspec.msgpack.Decoder(Directions)


def encode(message: Struct) -> bytes:
    return _encoder.encode((VERSION, message))


def decode(data: bytes | memoryview) -> Message:
    """Raises FrameError for anything but a well-formed message to a daemon, of this version."""
    message = decode_with(_messages, data, MAX_FRAME_BYTES)
    if isinstance(message, StepFrame):
        check_arrays(message)
    return message


def decode_directions(data: bytes) -> Directions:
    return decode_with(_directions, data, MAX_FRAME_BYTES)


def decode_with(
    decoder: "msgspec.msgpack.Decoder[_T]", data: bytes | memoryview | msgspec.Raw, limit: int
) -> _T:
    if len(data) > limit:
        raise FrameError("oversized", f"{len(data)} bytes, over the limit of {limit}")
    try:
        version, body = _envelope.decode(data)
        if version == VERSION:
            return decoder.decode(body)
    except (ValueError, RecursionError) as error:
        raise FrameError("malformed", str(error)) from error
    raise FrameError("unknown_version", f"version {version}, where this release speaks {VERSION}")


def entry_ids(packed: bytes) -> summary.Indices:
    return np.frombuffer(packed, dtype="<u4").astype(np.int64)


def pack_entry_ids(ids: summary.Indices | list[int]) -> bytes:
    return np.asarray(ids, dtype="<u4").tobytes()


def floats(packed: bytes) -> summary.Floats:
    return np.frombuffer(packed, dtype="<f8")


def pack_floats(values: summary.Floats) -> bytes:
    return values.astype("<f8", copy=False).tobytes()


def check_arrays(frame: StepFrame) -> None:
    """Raises FrameError unless their lengths fit each other. An entry id has 4 bytes, and a float 8."""
    entries, fingerprinted = len(frame.entries), len(frame.fingerprinted)
    witnesses = [witness for read in frame.late_reads for witness in read.witnesses]
    misfit = (
        len(frame.records) != 2 * summary.WIDTH * entries
        or len(frame.fingerprints) != 2 * fingerprinted
        or len(frame.micro_batches) not in (0, entries)
        or any(
            length % 4 for length in (entries, fingerprinted, *(len(it.entries) for it in frame.late_reads))
        )
        or any(len(it.values) % (4 if it.single else 8) for it in frame.vectors)
        or any(len(it.values) % 8 for it in frame.summands)
        or any(len(it.before) % 8 or len(it.before) != len(it.after) for it in witnesses)
    )
    if misfit:
        raise FrameError("malformed", "its arrays do not fit each other")
