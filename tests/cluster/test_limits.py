"""Each stated limit refuses at once, in a daemon whose memory is capped; and the decoders under fuzzing."""

import contextlib
import random
import resource
import zlib

import msgspec
import pytest
import zmq

from benchmarks.footprint import megabytes
from tests.cluster.test_compaction import Job
from tests.support.processes import eventually
from tests.support.ranks import Rank, identity
from trainvitals.protocol import frames
from trainvitals.protocol.frames import Entry, FrameError, Greeting, Place, StepFrame
from trainvitals.protocol.ring import RingReader, RingWriter
from trainvitals_daemon.fanin.messages import Parcel, decode_cargo
from trainvitals_daemon.fanin.parcels import Packer
from trainvitals_daemon.ingest.attempts import MAX_ATTEMPTS
from trainvitals_daemon.ingest.hub import MAX_PROCESSES
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.lineup import Lineup
from trainvitals_daemon.merge.partial import PartialStep, RankFrame
from trainvitals_daemon.merge.step import resolve

PROCESS = "a" * 16


def greeting(process=PROCESS, entries=(), **changes):
    return frames.encode(Greeting(process, 1, identity(**changes), Place(), entries))


def with_raw(message, field, count, item):
    """A list too long to be worth making here."""
    fields = msgspec.to_builtins(message, builtin_types=(bytes,))
    raw = msgspec.Raw(b"\xdd" + count.to_bytes(4, "big") + msgspec.msgpack.encode(item) * count)
    return msgspec.msgpack.encode((frames.VERSION, fields | {field: raw}))


CASES = {
    "frame size": ("oversized", lambda: [bytes(frames.MAX_FRAME_BYTES + 1)]),
    "tensors": (
        "malformed",
        lambda: [with_raw(Greeting(PROCESS, 1, identity(), Place(), ()), "entries", 3_000_000, ["a", ""])],
    ),
    "vectors": ("malformed", lambda: [with_raw(StepFrame(PROCESS, 1, 1, 0), "vectors", 4_000_000, [0, b""])]),
    "ranks": ("malformed", lambda: [greeting(world_size=frames.MAX_RANKS + 1)]),
    "name length": (
        "malformed",
        lambda: [greeting(entries=[Entry("grad", "n" * (frames.MAX_NAME_LENGTH + 1))])],
    ),
    "runs": ("over_limit", lambda: [greeting(f"{it:016x}", run=f"job{it}") for it in range(MAX_ATTEMPTS)]),
    "processes": (
        "over_limit",
        lambda: [frames.encode(frames.Pointer(f"{it:016x}")) for it in range(MAX_PROCESSES)],
    ),
    "rate": ("over_limit", lambda: [frames.encode(frames.Pointer(PROCESS))] * 2000),
}


@pytest.mark.parametrize("limit", CASES)
def test_limit_is_refused_and_other_jobs_go_on(daemon, limit):
    (reason, make), healthy = CASES[limit], Rank(daemon.endpoint)
    healthy.step(1)
    eventually(lambda: daemon.metric("step") == 1)
    pid, before = daemon.process.pid, megabytes(daemon.process.pid)[0]
    with open(f"/proc/{pid}/statm") as statm:  # noqa: PTH123
        cap = int(statm.read().split()[5]) * resource.getpagesize() + (200 << 20)
    resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))

    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.connect(daemon.endpoint)

        def is_refused():
            return daemon.status().rejected[reason]

        for data in make():
            socket.send(data)
        eventually(lambda: is_refused() or (limit == "rate" and not list(map(socket.send, make()))))
    healthy.step(2)
    eventually(lambda: daemon.metric("step", run="job") == 2)
    assert daemon.status().rejected["internal_error"] == 0
    assert megabytes(pid)[0] < before + 100


def mutations(data, count, seed):
    generator = random.Random(seed)
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(generator.choice([1, 1, 2, 8])):
            at, length = generator.randrange(len(mutant)), generator.choice([0, 1, 1, 1, 4])
            mutant[at : at + generator.choice([length, length, 1])] = generator.randbytes(length)
        yield bytes(mutant)


@pytest.mark.parametrize("kind", ["greeting", "step"])
def test_mutated_frame_is_read_or_refused(kind):
    item = Job(2, 2).frame(1, TensorIndex())
    data = greeting(entries=[Entry("grad", "w")] * 3) if kind == "greeting" else frames.encode(item.frame)
    outcomes = set()
    for mutant in mutations(data, 4000, seed=0):
        try:
            outcomes.add(type(frames.decode(mutant)))
        except FrameError as error:
            outcomes.add(error.reason)
    assert outcomes == {Greeting if kind == "greeting" else StepFrame, "malformed", "unknown_version"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mutated_parcel_is_merged_or_refused():
    merged = 0
    for mutant in mutations(Job(2, 2).parcel([1, 2]), 3000, seed=0):
        index = TensorIndex()
        with contextlib.suppress(FrameError):
            parcel = decode_cargo(mutant)
            merged += isinstance(parcel, Parcel) and bool(resolve(Packer(index).unpack(parcel), index, ()))
    assert 100 < merged < 2900


def test_names_that_unfold_without_end_are_refused():
    parcel = decode_cargo(Job(1, 1).parcel([0]))
    parcel.names = zlib.compress(b"\xdd\xff\xff\xff\xff" + bytes(100 << 20), 1)
    with pytest.raises(FrameError):
        Packer(TensorIndex()).unpack(parcel)


def test_mutated_ring_gives_only_what_was_written_and_loses_only_what_was_hit(folder):
    writer, payloads = RingWriter(folder / "a.ring", 2048), [bytes([it]) * (20 + it) for it in range(60)]
    for payload in payloads:
        writer.append(payload)
    writer.close()
    data, generator = (folder / "a.ring").read_bytes(), random.Random(0)

    def read(contents):
        (folder / "a.ring").write_bytes(contents)
        with contextlib.closing(RingReader(folder / "a.ring")) as reader:
            return [*reader.read(), *reader.read()]

    whole = read(data)
    for mutant in mutations(data, 1000, seed=0):
        with contextlib.suppress(OSError):
            found = read(mutant)
            assert found == [payload for payload in payloads if payload in found]
    for at in generator.sample(range(64, len(data)), 200):
        assert len(read(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])) >= len(whole) - 1 > 10


def test_step_whose_frame_was_lost_is_not_held_for_ever():
    lineup = Lineup(2, 0, 0)
    # Rank 1 comes late, and its ring no longer has step 1.
    for rank, steps in ((0, range(1, 41)), (1, range(2, 41))):
        assert lineup.holds(1) == bool(rank)
        for step in steps:
            frame = StepFrame(str(rank) * 16, step, step, 0, final=True)
            assert lineup.add(PartialStep.of([RankFrame(frame, identity(rank, 2), Place(), None)]))
            list(lineup.release(step))
    assert not lineup.holds(1)
