"""The places where a rank waits for other ranks, or for the compiler."""

import contextlib
import functools
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from trainvitals.cycle.progress import PART
from trainvitals.hooks import patches, state

_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def install() -> None:
    patches.once_imported("torch._dynamo.callback", PART, _patch_compiler)
    if dist.is_available():
        _patch(dist.Work, "wait")
        # It broadcasts buffers.
        _patch(DistributedDataParallel, "_pre_forward")
        # On an accelerator it waits for an event instead.
        patches.once_imported(_FSDP2, PART, lambda module: _patch(module.FSDPParamGroup, "wait_for_unshard"))


def _patch(owner: type, name: str) -> None:
    patches.surround(owner, name, PART, _waiting, _waited)


def _waiting(*_args: Any, **_kwargs: Any) -> bool:
    return state.session.progress.wait()


def _waited(was_marked: bool, result: object, *_args: Any, **_kwargs: Any) -> None:
    # A rank whose wait fails is the victim of another, which the daemon can tell from this.
    if was_marked and result is not patches.FAILED:
        state.session.progress.resume()


def _patch_compiler(module: Any) -> None:
    """The compiler's own list of callbacks is emptied by torch.compiler.reset."""
    handler = module.CompilationCallbackHandler

    def announcing(original: Any, is_start: bool) -> Any:
        @functools.wraps(original)
        def run(*args: Any) -> Any:
            # `guarded` stands aside while compiling.
            with contextlib.suppress(Exception):
                state.session.progress.compiling(is_start)
            return original(*args)

        return run

    for name, is_start in (("run_start_callbacks", True), ("run_end_callbacks", False)):
        patches.replace(handler, name, announcing(getattr(handler, name), is_start))
