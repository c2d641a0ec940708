"""Training-health telemetry for PyTorch.

`TRAINVITALS=1` is enough for most scripts. Every call here is optional, none raises into the
trainer, and all but `attach` do nothing while the probe is off.
"""

# The start-up hook imports this file in every Python process, so it imports nothing itself.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.nn import Module
    from torch.optim import Optimizer

    from trainvitals.calls import Calls

__all__ = ["attach", "detach", "experts", "incidents", "inputs", "log", "set_step", "tap"]

_calls: "Calls | None" = None


def attach(
    model: "Module | Sequence[Module]",
    optimizer: "Optimizer | Sequence[Optimizer] | None" = None,
    *,
    shards: "Mapping[str, ProcessGroup] | None" = None,
    tensor_parallel: "ProcessGroup | None" = None,
    pipeline_stage: "tuple[int, int] | None" = None,
) -> None:
    """Turn the probe on for this model, unless TRAINVITALS says off. Calling it again is harmless.

    The keywords declare what a hand-written layout does not show:

    - `shards` maps a glob of parameter names to the group whose ranks each hold a different part.
    - `tensor_parallel` is the group whose ranks are fed the same samples.
    - `pipeline_stage` is this model's stage, from 0, and the number of stages.
    """
    from trainvitals import startup

    startup.start()
    if _calls is not None:
        _calls.attach(model, optimizer, shards, tensor_parallel, pipeline_stage)


def detach() -> None:
    """Send what is pending, then remove every hook and patch."""
    from trainvitals import startup

    startup.stop()


def log(**values: "float | str | Tensor | Sequence[float] | Sequence[str]") -> None:
    """Add scalars or small vectors to the current step. Tensors cause no host sync.

    After an optimizer step, and until the next training forward or `set_step`, that is the step
    just ended. `loss` and `tokens` replace what the probe infers; `sample_ids` is kept per rank.
    """
    if _calls is not None:
        _calls.log(values)


def tap(name: str, tensor: "Tensor") -> None:
    """Record a tensor of the training forward as an activation called `name`."""
    if _calls is not None:
        _calls.tap(name, tensor)


def experts(name: str, counts: "Tensor | Sequence[int]") -> None:
    """Record the tokens that each expert got from this rank, for a router that is not found by itself.

    Call it in the forward, once per routing. Within a block, `name` is put after the block's own.
    """
    if _calls is not None:
        _calls.experts(name, counts)


def set_step(number: int) -> None:
    """Give the number of the step now running. Later steps count on from it."""
    if _calls is not None:
        _calls.set_step(number)


def inputs(
    batch: object,
    *,
    context_parallel: "ProcessGroup | None" = None,
    positions: "Tensor | None" = None,
    replicated: "Sequence[str]" = (),
) -> None:
    """Name a training micro-batch for the signal `evidence`, in place of the inputs that it finds itself.

    With `context_parallel`, each rank of that group holds a piece of every field's second dimension: at
    `positions`, or else in the ranks' order. Fields that match a glob in `replicated` are whole on each.
    """
    if _calls is not None:
        _calls.inputs(batch, context_parallel, positions, replicated)


def incidents() -> "list[dict[str, Any]]":
    """The open incidents that this rank has heard of, as rows of `alerts`. It never waits.

    Ranks hear at different moments, so let them agree before they act on it together.
    """
    return [] if _calls is None else _calls.incidents()
