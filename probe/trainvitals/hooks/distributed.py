"""The job's own collectives. Patching the process group reaches every caller, however it imported them."""

from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from trainvitals.hooks import patches, state

PART = "collectives"


class _Operation(NamedTuple):
    name: str
    # Which of the method's arguments hold the buffers.
    given: int | None
    received: int | None


_IN_PLACE = {"allreduce": "all_reduce", "allreduce_coalesced": "all_reduce"}
_IN_PLACE |= {"broadcast": "broadcast", "reduce": "reduce"}
_OUT_OF_PLACE = {
    "all_gather": (
        *("allgather", "all_gather_single", "_allgather_base", "allgather_coalesced"),
        *("all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
    ),
    "reduce_scatter": (
        *("reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base"),
        *("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
    ),
    "all_to_all": ("alltoall", "all_to_all_single", "alltoall_base"),
    "gather": ("gather",),
    "scatter": ("scatter",),
}
_OPERATIONS = {
    **{method: _Operation(name, 0, 0) for method, name in _IN_PLACE.items()},
    **{method: _Operation(name, 1, 0) for name, methods in _OUT_OF_PLACE.items() for method in methods},
    "send": _Operation("send", 0, None),
    **dict.fromkeys(("recv", "recv_anysource"), _Operation("recv", None, 0)),
}


def install() -> None:
    """Called when the signal first comes on. Until then the job's calls pass through nothing of ours."""
    for method in _OPERATIONS.keys() & vars(dist.ProcessGroup).keys():
        patches.surround(dist.ProcessGroup, method, PART, partial(_calling, _OPERATIONS[method]), _called)
    patches.surround(dist.Work, "wait", PART, after=_waited)


def _calling(operation: _Operation, group: Any, *args: Any, **_kwargs: Any) -> object:
    given, received = (args[at] if at is not None and at < len(args) else None for at in operation[1:])
    root = getattr(args[-1], "rootRank", None) if args else None
    if operation.name == "broadcast" and root != group.rank():
        given = None
    elif operation.name == "reduce" and root != group.rank():
        received = None
    return state.session.panel.collectives.calling(operation.name, given, received)


def _called(exchange: Any, work: object, *_args: Any, **_kwargs: Any) -> None:
    if exchange is not None and work is not patches.FAILED:
        state.session.panel.collectives.called(exchange, work)


def _waited(_: None, result: object, work: object, *_args: Any, **_kwargs: Any) -> None:
    if result is not patches.FAILED:
        state.session.panel.collectives.waited(work)
