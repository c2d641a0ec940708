"""Numbers an attempt's logical tensors, so that ranks' frames merge as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trainvitals.protocol.catalogue.signals import HISTOGRAM_PREFIX
from trainvitals.protocol.frames import (
    MAX_ENTRIES,
    MAX_NAME_LENGTH,
    NO_CYCLE,
    NO_STAGE,
    POOLED,
    Entry,
    FrameError,
    Place,
    Position,
)
from trainvitals.protocol.summary import Indices, Mask
from trainvitals_daemon.text import printable

PER_RANK_SIGNAL = "grad_local"
_KEPT_BY_RANK = (PER_RANK_SIGNAL, HISTOGRAM_PREFIX + PER_RANK_SIGNAL, "collectives")
MAX_TENSORS = 4 * MAX_ENTRIES
MAX_SIGNALS = 64

# The columns of what `register` returns. SPAN is how many shards, from SHARD on, a row has merged.
COLUMNS = 5
TENSOR, SHARD, SHARDS, MAYBE_SPLIT, SPAN = range(COLUMNS)


class TensorKey(NamedTuple):
    signal: str
    stage: int
    name: str
    cycle: int
    rank: int | None
    layer: str
    position: Position = Position()
    sampled_from: int = 0
    micro_batch: int = POOLED

    def entry(self) -> Entry:
        """One that another index would give this key."""
        where = (self.stage, self.rank or 0, 1, False, self.layer, self.position)
        return Entry(self.signal, self.name, self.cycle, *where, self.sampled_from, self.micro_batch)


class TensorIndex:
    """Only ever grows, so another thread may read what it has been handed."""

    def __init__(self) -> None:
        self.keys: list[TensorKey] = []
        self.signals: list[str] = []
        self.layers: list[tuple[int, str]] = []
        # By tensor: positions in `signals` and `layers`, its cycle, and the tensor that pools its cycles.
        self.signal_of = self.layer_of = self.cycle_of = self.pool_of = np.empty(0, np.int64)
        # Its micro-batch, the elements of which it is a sample, and the weight that it is the update of.
        self.micro_batch_of = self.sampled_from = self.weight_of = np.empty(0, np.int64)
        # Whether it pools the outputs of a block in a stack.
        self.is_block_output = np.empty(0, bool)
        self._ids: dict[TensorKey, int] = {}
        self._layer_ids: dict[tuple[int, str], int] = {}
        self._columns: list[tuple[int, ...]] = []
        self._stages: set[int] = set()
        self._stage_count = 1
        self._stages_by_name: dict[str, set[int]] = {}
        self._renumbered = False

    def register(self, entries: Sequence[Entry], place: Place) -> Indices:
        """A row per entry. Raises FrameError past the limits."""
        self.add_place(place)
        signals = {*self.signals, *(entry.signal for entry in entries)}
        if len(signals) > MAX_SIGNALS or len(self.keys) + 3 * len(entries) > MAX_TENSORS:
            raise FrameError(
                "oversized", f"a run has at most {MAX_SIGNALS} signals and {MAX_TENSORS} tensors"
            )
        rows = [(self._id_of(_key(item)), item.shard, item.shards, item.maybe_split, 1) for item in entries]
        if len(self._columns) > len(self.pool_of):
            columns = np.array(self._columns).T.copy()
            self.micro_batch_of, self.sampled_from, self.weight_of = columns[4:7]
            self.is_block_output = columns[7] > 0
            self.signal_of, self.layer_of, self.cycle_of, self.pool_of = columns[:4]
        return np.array(rows, dtype=np.int64).reshape(-1, COLUMNS)

    def add_place(self, place: Place) -> None:
        self._stages.update(place.stages)
        self._stage_count = place.stage_count

    @property
    def version(self) -> object:
        """Changes whenever a name may have."""
        return len(self.keys), len(self._stages)

    def shown(self, stage: int, name: str) -> str:
        """A name as users see it. Until every stage is known, none can be trusted to be unique."""
        ambiguous = self._renumbered or len(self._stages) < self._stage_count
        if stage == NO_STAGE or not name or not (ambiguous or len(self._stages_by_name.get(name, ())) > 1):
            return name
        return f"stage{stage}/{name}"

    def name(self, tensor: int) -> str:
        return self.shown(self.keys[tensor].stage, self.keys[tensor].name)

    def is_signal(self, tensors: Indices, signal: str) -> Mask:
        code = self.signals.index(signal) if signal in self.signals else -1
        return self.signal_of[tensors] == code  # type: ignore[no-any-return]

    def _id_of(self, key: TensorKey) -> int:
        if key not in self._ids:
            pool = None if key.cycle == NO_CYCLE else self._id_of(key._replace(cycle=NO_CYCLE))
            weight = (
                self._id_of(key._replace(signal="param", sampled_from=0)) if key.signal == "update" else -1
            )
            tensor = self._ids[key] = len(self.keys)
            self.keys.append(key)
            if key.signal not in self.signals:
                self.signals.append(key.signal)
            layer = self._layer_ids.setdefault((key.stage, key.layer), len(self.layers))
            if layer == len(self.layers):
                self.layers.append((key.stage, key.layer))
            is_block = key.name == key.layer and bool(key.position.stack)
            is_output = is_block and (key.signal, key.cycle) == ("activation", NO_CYCLE)
            codes = (self.signals.index(key.signal), layer, key.cycle, tensor if pool is None else pool)
            self._columns.append((*codes, key.micro_batch, key.sampled_from, weight, is_output))
            if key.stage != NO_STAGE:
                self._note_stage(key)
        return self._ids[key]

    def _note_stage(self, key: TensorKey) -> None:
        stages = self._stages_by_name.setdefault(key.name, set())
        stages.add(key.stage)
        is_block = key.signal.startswith("activation") and key.name == key.layer != "output"
        self._renumbered |= is_block and len(stages) > 1


def _key(entry: Entry) -> TensorKey:
    rank = entry.shard if entry.signal in _KEPT_BY_RANK else None
    stack, depth, part = entry.position
    place = (_shown(entry.layer), Position(_shown(stack), depth, _shown(part)))
    sample = (entry.sampled_from, entry.micro_batch)
    return TensorKey(entry.signal, entry.stage, _shown(entry.name), entry.cycle, rank, *place, *sample)


def _shown(name: str) -> str:
    """Escapes lengthen it, and it may have to travel again."""
    return printable(name)[:MAX_NAME_LENGTH]
