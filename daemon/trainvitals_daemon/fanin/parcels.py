"""Packs a step's frames for another daemon, which numbers tensors in its own way, and unpacks them."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from trainvitals.protocol import frames
from trainvitals.protocol.frames import MAX_ENTRIES, MAX_RANKS, Entry, FrameError, StepFrame
from trainvitals.protocol.summary import Indices
from trainvitals_daemon.fanin.compaction import compact
from trainvitals_daemon.fanin.messages import MAX_MESSAGE_BYTES, Carried, Member, Parcel
from trainvitals_daemon.merge.index import COLUMNS, SHARD, SPAN, TENSOR, TensorIndex
from trainvitals_daemon.merge.partial import PartialStep, RankFrame, entries_needed, entries_used

_MAX_REMEMBERED = 512
_entries = msgspec.msgpack.Decoder(Annotated[list[Entry], msgspec.Meta(max_length=2 * MAX_ENTRIES)])


class Packer:
    """One attempt's. Most steps use the same few sets of names, which are worked out once."""

    def __init__(self, index: TensorIndex) -> None:
        self._index = index
        self._packed: dict[bytes, bytes] = {}
        self._unpacked: dict[bytes, Indices] = {}

    def pack_batches(self, items: Iterable[RankFrame]) -> list[Parcel]:
        """Keeps other daemons' batches apart, so that a restarted one can replace its own by a larger."""
        batches = defaultdict(list)
        for item in items:
            batches[item.batch].append(item)
        return list(map(self.pack, batches.values()))

    def pack(self, items: Sequence[RankFrame]) -> Parcel:
        items = compact(items, self._index)
        used = [np.unique(entries_used(item.frame)) for item in items]
        manifests = [item.manifest[ids].astype(np.int64) for item, ids in zip(items, used, strict=True)]
        tensors = np.unique(np.concatenate([manifest[:, TENSOR] for manifest in manifests]))
        selections = list({id(item.selection): item.selection for item in items}.values())
        selections = [it for at, it in enumerate(selections) if selections.index(it) == at]
        members: dict[int, Member] = {}
        for item, ids, manifest in zip(items, used, manifests, strict=True):
            manifest[:, TENSOR] = np.searchsorted(tensors, manifest[:, TENSOR])
            fresh = Member(item.identity, item.place, selections.index(item.selection), [])
            frame, packed = _renumbered(item.frame, ids), manifest.astype("<i4").tobytes()
            carried = Carried(frame, packed, item.batch is not None, item.is_carrier)
            members.setdefault(item.rank, fresh).frames.append(carried)
        names = _remembered(self._packed, tensors.tobytes(), lambda: self._names(tensors))
        return Parcel(items[0].frame.step, names, selections, list(members.values()))

    def unpack(self, parcel: Parcel) -> PartialStep:
        """Raises FrameError."""
        tensors = _remembered(self._unpacked, parcel.names, lambda: self._register(parcel))
        carried = [(member, it) for member in parcel.members for it in member.frames]
        batch = frozenset((it.frame.process, it.frame.sequence) for _, it in carried if it.was_compacted)
        try:
            rows = (
                np.frombuffer(b"".join(it.manifest for _, it in carried), "<i4").reshape(-1, COLUMNS).copy()
            )
            if not ((rows >= 0).all() and (rows[:, SHARD:] <= MAX_RANKS).all() and rows[:, SPAN].all()):
                raise ValueError("a shard is out of range")
            rows[:, TENSOR] = tensors[rows[:, TENSOR]]
            items, start = [], 0
            for member, (frame, packed, was_compacted, is_carrier) in carried:
                # A copy, so that a frame that is kept does not keep the carrier's rows.
                manifest = rows[start : (start := start + len(packed) // (4 * COLUMNS))].copy()
                _check(frame, member, parcel.step, len(manifest))
                facts = (member.identity, member.place, manifest, parcel.selections[member.selection])
                digested = [vector.floats() for vector in frame.vectors]
                items.append(RankFrame(frame, *facts, digested, batch if was_compacted else None, is_carrier))
        except (ValueError, IndexError) as error:
            raise FrameError("malformed", str(error)) from error
        for place in {member.place for member in parcel.members}:
            self._index.add_place(place)
        return PartialStep.of(items)

    def _names(self, tensors: Indices) -> bytes:
        return zlib.compress(
            msgspec.msgpack.encode([self._index.keys[it].entry() for it in tensors.tolist()])
        )

    def _register(self, parcel: Parcel) -> Indices:
        try:
            entries = _entries.decode(zlib.decompressobj().decompress(parcel.names, MAX_MESSAGE_BYTES))
        except (zlib.error, ValueError) as error:
            raise FrameError("malformed", str(error)) from error
        return self._index.register(entries, parcel.members[0].place)[:, TENSOR].copy()


def _remembered(known: dict[bytes, Any], key: bytes, make: Callable[[], Any]) -> Any:
    if key not in known:
        if len(known) >= _MAX_REMEMBERED:
            known.clear()
        known[key] = make()
    return known[key]


def _check(frame: StepFrame, member: Member, step: int, entries: int) -> None:
    frames.check_arrays(frame)
    if frame.step != step or entries_needed(frame) > entries:
        raise ValueError("a frame does not belong in its parcel")
    if all(carried.is_carrier for carried in member.frames):
        raise ValueError("a carrier comes without a frame")


def _renumbered(frame: StepFrame, used: Indices) -> StepFrame:
    if not len(used) or used[-1] == len(used) - 1:
        return frame

    def packed(ids: bytes) -> bytes:
        return frames.pack_entry_ids(np.searchsorted(used, frames.entry_ids(ids)))

    def moved(items: Sequence[Any]) -> list[Any]:
        return [item._replace(entry=int(np.searchsorted(used, item.entry))) for item in items]

    reads = [
        it._replace(entries=packed(it.entries), witnesses=moved(it.witnesses)) for it in frame.late_reads
    ]
    lists = {"summands": moved(frame.summands), "vectors": moved(frame.vectors), "late_reads": reads}
    return msgspec.structs.replace(
        frame, entries=packed(frame.entries), fingerprinted=packed(frame.fingerprinted), **lists
    )
