"""Every private name of torch's core that the probe uses.

What belongs to one wrapper or framework stands in that one's file, under layouts/ or frameworks/.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import (
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode,
    _push_mode,
)

is_compiling = torch.compiler.is_compiling
is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)
no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = _disable_current_modes
current_dispatch_mode, pop_dispatch_mode, push_dispatch_mode = (
    _get_current_dispatch_mode,
    _pop_mode,
    _push_mode,
)
dispatch_mode_count = torch._C._len_torch_dispatch_stack
no_autocast = torch._C._DisableAutocast
# Runs a function's own body from within a function mode, which then sees the calls that it makes.
redispatch = getattr(torch.overrides, "redispatch_function", None)
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor

# clip_grad_norm_ looks this up on each call, so a patch also reaches scripts that imported it earlier.
CLIP_WITH_NORM = "_clip_grads_with_norm_"

HAS_ORDERED_OPERATORS = hasattr(torch.library.Library, "_register_effectful_op")

_TRACING_MODES = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)


def is_tracing() -> bool:
    """Whether operations are being recorded or faked rather than run for training."""
    return torch._C._get_tracing_state() is not None or any(
        torch._C._get_dispatch_mode(key) for key in _TRACING_MODES
    )


def in_backward() -> bool:
    """True in a checkpoint's recomputation too, reentrant or not."""
    return bool(torch._C._current_graph_task_id() != -1)


def after_this_backward(callback: Callable[[], None]) -> None:
    """Callbacks run in the order queued, once the last gradient has been accumulated."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def never_compile(function: Callable[..., Any], *, or_callees: bool) -> None:
    """Keeps torch.compile from starting a graph at this function. Does not import the compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if or_callees else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)


def uses_compiler() -> bool:
    """Whether anything in this process has been given to torch.compile."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and any(backend is not None for backend in frames.cached_backends.values())


def schema_of(operator: Any) -> list[Any]:
    return operator._schema.arguments  # type: ignore[no-any-return]


def contents(tensor: Tensor) -> tuple[int, int]:
    """The same for a tensor and for a view of all of it, until either is written to."""
    return tensor.data_ptr(), tensor._version


def keep_in_order(library: torch.library.Library, operator: str) -> None:
    """Gives an operator an effect, so that the compiler neither drops nor reorders it."""
    library._register_effectful_op(operator, torch._library.effects.EffectType.ORDERED)


def children(module: Module) -> Iterator[tuple[str, Module]]:
    """Unlike named_children, cannot be overridden by a wrapper."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def own_parameters(module: Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in module._parameters.items() if tensor is not None}


def has_target(node: Any) -> bool:
    return hasattr(type(node), "_saved_target")


def saved_target(node: Any) -> Tensor | None:
    """None if reading it would run a hook of the job's, which may recompute or give it up."""
    is_plain = getattr(node._raw_saved_target, "unpack_hook", True) is None
    return node._saved_target if is_plain else None


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether a subclass keeps its elements somewhere other than the tensor's storage."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_fake(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)


def finished_collective(tensor: Tensor) -> Tensor:
    """The result behind an AsyncCollectiveTensor. The model's next operation would wait for it too."""
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        return tensor.trigger_wait()  # type: ignore[attr-defined, no-any-return]
    return tensor


def loss_scale(scaler: Any) -> Tensor | None:
    """The scale as a tensor; get_scale() would sync."""
    return scaler._scale if scaler.is_enabled() else None


def overflow_flags(scaler: Any, optimizer: object) -> list[Tensor]:
    state = scaler._per_optimizer_states.get(id(optimizer), {})
    return list(state.get("found_inf_per_device", {}).values())


def rendezvous_address() -> str:
    """The port or file at which the default process group met."""
    store: Any = torch.distributed.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "port", None) or getattr(store, "path", ""))
