"""What the public calls do while the probe is on."""

import operator
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import Module
from torch.optim import Optimizer

from trainvitals import notices
from trainvitals.boundary import guarded
from trainvitals.hooks import state
from trainvitals.layouts.world import ranks_of
from trainvitals.protocol.frames import MAX_STEP


class Calls:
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
        for each in optimizer if isinstance(optimizer, Sequence) else filter(None, [optimizer]):
            session.trainee_of(each)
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
        state.session.log(values)

    def tap(self, name: str, tensor: Tensor) -> None:
        state.session.activations.tap(name, tensor)

    @guarded("set_step")
    def set_step(self, number: int) -> None:
        if isinstance(number, Tensor) and not number.is_cpu:
            notices.note("set_step ignores a device tensor, since reading it would sync.")
        elif not 0 <= operator.index(number) < MAX_STEP // 2:
            notices.note("set_step ignores a number that is negative or over 2**52.")
        else:
            state.session.set_step(operator.index(number), "set_step")
