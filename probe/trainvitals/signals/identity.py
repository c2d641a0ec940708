"""Part of `evidence`: a digest of each sample that the model and the loss were given."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from torch import Tensor

from trainvitals import notices, private
from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.passes import Call, Visit
from trainvitals.cycle.trainee import Stepping
from trainvitals.kernels import exact
from trainvitals.kernels.summarise import is_readable
from trainvitals.layouts import dtensor
from trainvitals.layouts.world import rank_and_world_size
from trainvitals.protocol import digests
from trainvitals.protocol.digests import Words
from trainvitals.protocol.proofs import Fed
from trainvitals.protocol.selection import matches
from trainvitals.signals.collector import Collector
from trainvitals.signals.nested import nodes_behind, tensors_in
from trainvitals.structure.sites import Role, Site

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

PART = "input identity"
_MAX_DEPTH, _MAX_NODES = 8, 4096
_HALF = (torch.float16, torch.bfloat16)


@dataclass
class Split:
    """How context parallelism has cut each sample, along the second dimension."""

    ranks: list[int]
    # Where this rank's columns lie in the whole, if they do not simply follow the rank before's.
    positions: Tensor | None
    replicated: Sequence[str]


@dataclass
class _Batch:
    samples: int
    split: Split | None = None
    # By path: the rows' digests, and for a piece the elements in each.
    fields: dict[str, tuple[Words, int | None]] = field(default_factory=dict)


class Identity(Collector):
    signals = ("evidence",)

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._found: dict[Visit, _Batch] = {}
        # From the public call. They take the place of what is found.
        self._given: list[_Batch] = []
        self._is_half = self._lacks_targets = False

    def arrange(self, sites: Sequence[Site]) -> None:
        for site in (site for site in sites if site.role is not Role.INNER):
            site.watch(self._entered, self._left)

    @guarded(PART)
    def declare(self, batch: object, split: Split | None) -> None:
        if "evidence" not in self.session.panel.selection.signals:
            return
        # It usually comes just before a step's first forward, and so is what begins the step.
        self.session.begin("between")
        if self.is_on():
            self._given.append(_hashed(dict(_leaves(batch, "")), split))

    @guarded(PART)
    def _entered(self, call: Call) -> None:
        if call.site is not call.visit.site or call.cycle:
            return
        leaves = dict(_leaves(dict(enumerate(call.args)) | call.kwargs, ""))
        batch = _hashed(leaves, None, hashes=call.site.stage <= 0)
        self._found[call.visit] = batch

    @guarded(PART)
    def _left(self, call: Call) -> None:
        if call.site is call.visit.site and call.visit in self._found:
            for tensor in (tensor for tensor in tensors_in(call.output) if tensor.grad_fn):
                cast(Any, tensor.grad_fn).metadata[PART] = call.visit
                self._is_half |= tensor.dtype in _HALF or torch.is_autocast_enabled(tensor.device.type)

    @guarded(PART)
    def before_backward(self, roots: object) -> None:
        """torch's losses save their targets in the graph, between the loss and the model's outputs."""
        behind = nodes_behind(roots, ends=lambda node: PART in node.metadata)
        nodes = list(itertools.islice(behind, _MAX_NODES)) if self._found else []
        visits = [node.metadata[PART] for node in nodes if PART in node.metadata]
        targets = [
            private.saved_target(it) for it in nodes if PART not in it.metadata and private.has_target(it)
        ]
        self._lacks_targets |= any(target is None for target in targets)
        if len(set(visits)) == 1 and (batch := self._found.get(visits[0])):
            given = (dtensor.local(it) for it in targets if it is not None and not it.requires_grad)
            for number, target in enumerate(given):
                # A loss is often given the samples' tokens end to end.
                rows = target.reshape(batch.samples, -1) if target.numel() % batch.samples == 0 else target
                batch.fields[f"target {number}"] = _rows(rows, batch.samples, None), None

    @guarded(PART)
    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        found = {visit.key: batch for visit, batch in self._found.items() if visit.reached}
        numbers = draft.micro_batch_numbers()
        batches = list(enumerate(self._given)) or [
            (numbers[key], it) for key, it in found.items() if key in numbers
        ]
        if not self._given and len({key[0] for key in found if key}) > 1:
            notices.note("the inputs of several models have no identity; give them to trainvitals.inputs.")
            batches = []
        if not self._given and self._lacks_targets:
            notices.note(
                "the loss's targets cannot be read without harm; give the batch to trainvitals.inputs."
            )
            batches = []
        self._is_half |= any((held.model or held).tensor.dtype in _HALF for held in stepping.trainee.holdings)
        draft.testimony.fed += (it for number, batch in batches for it in self._fed(number, batch))
        self._found, self._given, self._lacks_targets = {}, [], False

    def _fed(self, number: int, batch: _Batch) -> Iterator[Fed]:
        place, rank, split = self.session.registry.place, rank_and_world_size()[0], batch.split
        feeder = place.data_index - (rank - min(split.ranks) if split else 0)
        if split is None and place.stage_count == 1 and batch.fields:
            terms = digests.sample_terms({name: rows for name, (rows, _) in batch.fields.items()})
            yield Fed(feeder, number, "", terms.astype("<u8").tobytes(), self._is_half)
            return
        for name, (rows, width) in batch.fields.items():
            piece = (split.ranks.index(rank), len(split.ranks), width) if split and width is not None else ()
            yield Fed(feeder, number, name[-256:], rows.astype("<u8").tobytes(), self._is_half, *piece)


def _leaves(value: object, path: str, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if isinstance(value, Tensor):
        local = dtensor.local(value)
        if local.numel() and is_readable(local) and not local.is_complex():
            yield path or ".", local
    elif depth < _MAX_DEPTH:
        items: Any = ()
        if isinstance(value, Mapping):
            items = value.items()
        elif isinstance(value, list | tuple):
            items = enumerate(value)
        elif dataclasses.is_dataclass(value):
            items = ((it.name, getattr(value, it.name, None)) for it in dataclasses.fields(value))
        for key, item in items:
            yield from _leaves(item, f"{path}.{key}" if path else str(key), depth + 1)


def _hashed(leaves: dict[str, Tensor], split: Split | None, hashes: bool = True) -> _Batch:
    """A later pipeline stage is fed activations, which say only how many samples there are."""
    ordered = sorted(leaves, key=lambda name: not name.endswith("input_ids"))
    batch = _Batch(next((len(leaves[name]) for name in ordered if leaves[name].dim()), 1), split)
    for name, tensor in leaves.items() if hashes else ():
        if split is None or tensor.dim() < 2 or matches(name, split.replicated):
            batch.fields[name] = _rows(tensor, batch.samples, None), None
        else:
            width = tensor[0].numel() if split.positions is None else 0
            batch.fields[name] = _rows(tensor, batch.samples, split.positions), width
    return batch


def _rows(tensor: Tensor, samples: int, positions: Tensor | None) -> Words:
    """A digest for each sample, or one for a tensor that they share. Its type's width is no part of it."""
    host = exact.on_host(tensor)
    inner = host[0, 0].numel() if positions is not None else 1
    rows = host.reshape(samples if host.dim() and len(host) == samples else 1, -1)
    columns = np.arange(rows.shape[1])
    if positions is not None:
        columns = (exact.on_host(positions).long().numpy().reshape(-1, 1) * inner + np.arange(inner)).ravel()
    weights = digests.powers(columns)
    wide = (row.double() if row.is_floating_point() else row.long() for row in rows)
    return np.array([(digests.mixed(exact.bits_of(row)) * weights).sum() for row in wide], np.uint64)
