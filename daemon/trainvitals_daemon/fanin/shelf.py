"""Where a root keeps the steps that still lack a node, however long that stays away."""

import functools
import operator

import msgspec

from trainvitals_daemon.fanin.messages import Parcel
from trainvitals_daemon.fanin.parcels import Packer
from trainvitals_daemon.fanin.store import Store
from trainvitals_daemon.merge.partial import PartialStep


class Shelf:
    def __init__(self, store: Store, attempt_label: str, packer: Packer) -> None:
        self._store, self._label, self._packer = store, f"{attempt_label}:", packer
        labels = ((label, number) for number, (label, _) in store.index.items())
        self._numbers = {
            int(it.rpartition(":")[2]): number for it, number in labels if it.startswith(self._label)
        }

    def put(self, partial: PartialStep) -> None:
        data = msgspec.msgpack.encode(self._packer.pack_batches(partial.frames.values()))
        number = self._store.put(data, f"{self._label}{partial.step}")
        self.discard(partial.step)
        self._numbers[partial.step] = number
        while (oldest := next(iter(self._numbers))) != partial.step and self._numbers[
            oldest
        ] not in self._store.index:
            del self._numbers[oldest]

    def get(self, step: int) -> PartialStep | None:
        if self._numbers.get(step) not in self._store.index:
            return None
        parcels = msgspec.msgpack.decode(self._store.get(self._numbers[step]), type=list[Parcel])
        return functools.reduce(operator.or_, map(self._packer.unpack, parcels))

    def discard(self, step: int) -> None:
        if (number := self._numbers.pop(step, 0)) in self._store.index:
            self._store.remove(number)
