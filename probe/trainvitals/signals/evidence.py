"""The `evidence` signal: exact digests of parameters at each stage of a step. It waits for the device."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.trainee import Stepping
from trainvitals.kernels import exact
from trainvitals.kernels.reading import Reading
from trainvitals.kernels.summarise import is_readable
from trainvitals.layouts import dtensor
from trainvitals.layouts.holding import Holding
from trainvitals.protocol.proofs import MAX_KEPT_VALUES, STAGES, Proof, Stage
from trainvitals.protocol.selection import watch_of
from trainvitals.protocol.spelling import dtype_name
from trainvitals.signals.collector import Collector
from trainvitals.structure.sites import Site
from trainvitals.transport.manifest import fit_name

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

SIGNAL = "evidence"


class Evidence(Collector):
    signals = (SIGNAL,)

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        # Master copies that have been stepped, and that the model has yet to be given.
        self._ahead: list[Holding] = []

    def arrange(self, sites: Sequence[Site]) -> None:
        self._ahead = []
        self.session.meter.witness = self._before_clipping if self.is_on() else None

    @guarded(SIGNAL)
    def _before_clipping(
        self, holdings: Sequence[Holding], gradients: Sequence[Tensor | None], scale: Reading | None
    ) -> list[Proof]:
        pairs = zip(reversed(holdings), reversed(gradients), strict=True)
        return [
            it for held, gradient in pairs for it in self._prove(held, "grad_before_clip", gradient, scale)
        ]

    @guarded(SIGNAL)
    def before_step(self, stepping: Stepping) -> None:
        proofs = stepping.kept[SIGNAL] = []
        scale = self.session.scale_on(stepping.trainee)
        for held in stepping.trainee.holdings:
            proofs += self._of_model(held, "weight_before")
            proofs += self._prove(held, "master_before", held.cut(held.tensor))
            if not stepping.is_engine:
                proofs += self._prove(held, "grad_after_clip", held.current_gradient(), scale)

    @guarded(SIGNAL)
    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        proofs, holdings = stepping.kept.get(SIGNAL, []), stepping.trainee.holdings
        for held, state in zip(holdings, self.states_of(stepping, holdings), strict=True):
            proofs += self._prove(held, "master_after", held.cut(held.tensor))
            if held.model is None or stepping.is_engine:
                proofs += self._of_model(held, "weight_after")
            else:
                self._ahead.append(held)
            for key, value in state.items() if self._wants(held, "state") else ():
                proofs += self._state(held, f"state/{key}"[:256], value)
        for held in self.session.registry.frozen() if stepping.leads else ():
            proofs += self._prove(held, "weight_after", held.cut(held.tensor))
        draft.testimony.proofs += proofs
        draft.signals.add(SIGNAL)

    @guarded(SIGNAL)
    def copied_back(self) -> None:
        ahead, self._ahead, journal = self._ahead, [], self.session.journal
        if proofs := [proof for held in ahead for proof in self._of_model(held, "weight_after")]:
            journal.current().testimony.proofs += proofs
            journal.send()

    def _wants(self, held: Holding, stage: Stage) -> bool:
        watch = watch_of(self.session.panel.selection, held.name)
        stages = watch.stages if watch else STAGES if held.elements <= MAX_KEPT_VALUES else ()
        return stage in stages and not held.silent

    def _of_model(self, held: Holding, stage: Stage) -> Iterator[Proof]:
        """Without master copies, the optimizer steps the model's own weights."""
        model = held.model or held
        # DeepSpeed empties a partitioned parameter.
        if self._wants(held, stage) and (model is held or model.tensor.numel()):
            yield from self._proof(held.name, stage, model, model.cut(model.tensor))

    def _prove(
        self, held: Holding, stage: Stage, tensor: Tensor | None, scale: Reading | None = None
    ) -> Iterator[Proof]:
        is_alike = dtensor.share_of(tensor) == dtensor.share_of(held.tensor)
        if tensor is not None and is_alike and self._wants(held, stage):
            yield from self._proof(held.name, stage, held, tensor, float(scale.operand()) if scale else 1.0)

    def _state(self, held: Holding, stage: str, value: object) -> Iterator[Proof]:
        tensor = torch.tensor(value, dtype=torch.float64) if isinstance(value, int | float) else value
        if not isinstance(tensor, Tensor):
            return
        is_elementwise = tensor.shape == held.tensor.shape and dtensor.share_of(tensor) == dtensor.share_of(
            held.tensor
        )
        if is_elementwise:
            yield from self._proof(held.name, stage, held, held.cut(tensor))
        # A factored statistic of one shard is no shard of the whole's.
        elif tensor.dim() == 0 or (held.shards == 1 and held.span is None):
            whole = Holding(held.name, tensor, tensor.numel(), stage=held.stage, shape=tuple(tensor.shape))
            yield from self._proof(held.name, stage, whole, tensor)

    def _proof(
        self, name: str, stage: str, held: Holding, tensor: Tensor, scale: float = 1.0
    ) -> Iterator[Proof]:
        local = dtensor.local(tensor)
        if local.is_complex() or not is_readable(local):
            return
        host = exact.on_host(local)
        if scale != 1:
            # Half precision cannot hold what it was scaled for.
            host = host.to(torch.promote_types(host.dtype, torch.float32)) / scale
        places = dtensor.places(tensor) if held.shards == dtensor.share_of(tensor).shards > 1 else None
        kind: Literal["known", "in order", "unknown"] = (
            "known" if places else "in order" if held.in_order else "unknown"
        )
        *figures, digest = exact.read(host, held.shape, places)
        dtype = dtype_name(host.dtype)
        where = (
            fit_name(name),
            stage,
            held.stage,
            held.shard,
            held.shards,
            list(held.shape),
            dtype,
            _layout(held),
        )
        proof = Proof(*where, *figures, kind, digest.to_bytes(8, "little"))  # type: ignore[arg-type, call-arg]
        # One replica's values will do, since the digests say whether the others are the same.
        is_first = held.shards > 1 or stage.startswith("state") or self.session.is_first_of_its_stage()
        if held.elements <= MAX_KEPT_VALUES and kind != "unknown" and is_first:
            proof.values = host.double().numpy().tobytes()
            if places:
                proof.indices = np.ravel_multi_index(np.ix_(*places), held.shape).astype("<u2").tobytes()
        yield proof


def _layout(held: Holding) -> str:
    if dtensor.is_dtensor(held.tensor):
        return dtensor.describe(held.tensor)
    return "whole" if held.shards == 1 else f"{held.shards} pieces"
