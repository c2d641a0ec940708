"""What the public calls do while the probe is on."""

import importlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module
from torch.optim import Optimizer

from trainvitals import notices, private
from trainvitals.boundary import guarded
from trainvitals.compiled.paths import EXPERTS, TAP
from trainvitals.hooks import state
from trainvitals.layouts.world import ranks_of
from trainvitals.protocol.frames import MAX_STEP
from trainvitals.signals.identity import Split


class Calls:
    """The compiler may trace these, and then must not see the session, whose state it would guard on."""

    def __init__(self, compiled_taps: bool) -> None:
        self._taps_when_compiled = compiled_taps and private.HAS_ORDERED_OPERATORS
        if self._taps_when_compiled:
            importlib.import_module("trainvitals.compiled.operators")

    @guarded("attach")
    def attach(
        self,
        model: Module | Sequence[Module],
        optimizer: Optimizer | Sequence[Optimizer] | None,
        shards: Mapping[str, ProcessGroup] | None,
        tensor_parallel: ProcessGroup | None,
        pipeline_stage: tuple[int, int] | None,
    ) -> None:
        session = state.session
        if not isinstance(model, Module | Sequence):
            raise TypeError(f"attach takes the model first, and was given {type(model).__name__}")
        for each in optimizer if isinstance(optimizer, Sequence) else filter(None, [optimizer]):
            session.roster.trainee_of(each)
        for root in [model] if isinstance(model, Module) else model:
            declared = session.registry.declared(root)
            if shards is not None:
                declared.shards = {glob: ranks_of(group) for glob, group in shards.items()}
            if tensor_parallel is not None:
                declared.tensor_parallel = ranks_of(tensor_parallel)
            if pipeline_stage is not None:
                stage, count = pipeline_stage
                if not 0 <= stage < count:
                    raise ValueError(f"pipeline_stage={pipeline_stage} is not (stage, number of stages)")
                declared.stage, declared.stage_count = stage, count

    def log(self, values: Mapping[str, object]) -> None:
        if not private.is_compiling():
            state.session.log(values)

    def tap(self, name: str, tensor: Tensor) -> None:
        if not private.is_compiling():
            state.session.panel.activations.tap(name, tensor)
        elif self._taps_when_compiled and type(tensor) is Tensor and not private.is_exporting():
            torch.ops.trainvitals.value(tensor.detach(), f"{TAP}{name}")

    def experts(self, name: str, counts: object) -> None:
        if not private.is_compiling():
            state.session.panel.experts.report(name, counts)
        elif self._taps_when_compiled and type(counts) is Tensor and not private.is_exporting():
            torch.ops.trainvitals.value(counts.detach(), f"{EXPERTS}{name}")

    @guarded("inputs()")
    def inputs(
        self, batch: object, group: ProcessGroup | None, positions: Tensor | None, replicated: Sequence[str]
    ) -> None:
        if state.session.follows_thread() and not private.in_backward():
            globs = [replicated] if isinstance(replicated, str) else replicated
            state.session.panel.identity.declare(
                batch, None if group is None else Split(ranks_of(group), positions, globs)
            )

    def incidents(self) -> list[dict[str, Any]]:
        return [] if private.is_compiling() else state.session.sender.incidents() or []

    @guarded("set_step")
    def set_step(self, number: int) -> None:
        if isinstance(number, Tensor) and not number.is_cpu:
            notices.note("set_step ignores a device tensor, since reading it would sync.")
        elif not 0 <= operator.index(number) < MAX_STEP // 2:
            notices.note("set_step ignores a number that is negative or over 2**52.")
        else:
            state.session.set_step(operator.index(number), "set_step")
