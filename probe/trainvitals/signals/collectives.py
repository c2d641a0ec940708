"""The `collectives` signal. Results are read when the job itself has waited for them, and never otherwise.

A vector is the bytes, and then the records of the buffers before and after.
"""

import importlib
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from types import FrameType
from typing import TYPE_CHECKING

import numpy as np
import torch.distributed as dist
from torch import Tensor

from trainvitals import notices
from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.measurement import Measurement, Vectors
from trainvitals.cycle.trainee import Stepping
from trainvitals.kernels.reading import Array, Reading
from trainvitals.layouts import dtensor
from trainvitals.layouts.world import rank_and_world_size
from trainvitals.protocol import summary
from trainvitals.protocol.frames import Entry
from trainvitals.protocol.selection import matches
from trainvitals.signals.collector import Collector
from trainvitals.structure.sites import Site

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

SIGNAL = "collectives"
_MAX_CALLS = 1024
_MAX_UNFINISHED = 64
_PLUMBING = (
    "trainvitals.",
    "torch.distributed.distributed_c10d",
    "torch.distributed.c10d_logger",
    "contextlib",
)
_UNREAD = Reading(summary.UNKNOWN[None])


@dataclass(slots=True)
class Exchange:
    entry: int
    size: int
    before: Reading
    received: list[Tensor]


class Collectives(Collector):
    signals = (SIGNAL,)

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._is_on = False
        self._calls: Counter[tuple[str, str]] = Counter()
        self._counted_in: int | None = None
        # By the id of their work, which is kept so that the id stays its own.
        self._unfinished: dict[int, tuple[object, Exchange]] = {}

    def arrange(self, sites: Sequence[Site]) -> None:
        self._is_on = self.is_on() and dist.is_available()
        if self._is_on and not hasattr(dist.ProcessGroup.allreduce, "__wrapped__"):
            importlib.import_module("trainvitals.hooks.distributed").install()

    def calling(self, operation: str, given: object, received: object) -> Exchange | None:
        session = self.session
        if not (self._is_on and session.panel.periodic):
            return None
        call_site = _call_site()
        if not matches(call_site, session.panel.selection.call_sites):
            return None
        step = session.counter.candidates()[0] if session.journal.running else session.counter.latest
        if step != self._counted_in:
            self._counted_in, self._calls = step, Counter()
        if self._calls.total() == _MAX_CALLS:
            notices.note(
                f"`collectives` reads a step's first {_MAX_CALLS} calls; `call_sites` chooses others."
            )
            return None
        self._calls[call_site, operation] += 1
        number, rank = self._calls[call_site, operation] - 1, rank_and_world_size()[0]
        entry = session.meter.manifest.id_of(Entry(SIGNAL, f"{operation} {call_site}", number, shard=rank))
        inputs, outputs = _buffers(given), _buffers(received)
        size = sum(tensor.numel() * tensor.element_size() for tensor in inputs or outputs)
        return Exchange(entry, size, self._read(inputs), outputs)

    def called(self, exchange: Exchange, work: object) -> None:
        # Without a work, the backend has ordered the stream itself.
        if work is None or not exchange.received:
            self._finish(exchange, self._read(exchange.received))
            return
        self._unfinished[id(work)] = work, exchange
        if len(self._unfinished) > _MAX_UNFINISHED:
            self._finish(self._unfinished.pop(next(iter(self._unfinished)))[1], _UNREAD)

    def waited(self, work: object) -> None:
        if found := self._unfinished.pop(id(work), None):
            self._finish(found[1], self._read(found[1].received))

    @guarded(SIGNAL)
    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        while self._unfinished:
            self._finish(self._unfinished.popitem()[1][1], _UNREAD)

    def _read(self, buffers: list[Tensor]) -> Reading:
        return self.session.meter.summarise(buffers) if buffers else _UNREAD

    def _finish(self, exchange: Exchange, after: Reading) -> None:
        size = exchange.size

        def combine(*sides: Array) -> Array:
            return np.concatenate(
                [[size], *(summary.merge_runs(side, np.zeros(1, int))[0] for side in sides)]
            )

        vectors = Vectors([exchange.entry], exchange.before.joined([after], combine))
        self.session.journal.current().measurements.append(Measurement.of(vectors))


def _buffers(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [dtensor.local(value)]
    return [tensor for item in value for tensor in _buffers(item)] if isinstance(value, list | tuple) else []


def _call_site() -> str:
    """Paths differ between nodes, so only the file and its folder are named."""
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frame = frame.f_back
    return f"{'/'.join(PurePath(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"
