"""Module calls. One patch of `Module.__call__` serves every model.

Forward hooks would not do: they travel in pickles and copies, are compiled by torch.jit.script, and
turn off TransformerEncoderLayer's fast path, which changes its bits.
"""

import functools
from typing import Any

from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

import trainvitals
from trainvitals import private
from trainvitals.boundary import guarded
from trainvitals.hooks import patches, state
from trainvitals.private import is_compiling
from trainvitals.signals.activations import IGNORED
from trainvitals.structure.sites import Role


def install() -> None:
    original = Module.__call__
    installed = trainvitals._calls

    @functools.wraps(original)
    def call(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or trainvitals._calls is not installed:
            return original(self, *args, **kwargs)
        session = state.session
        if session.registry.stale:
            _discover(self)
        site = session.registry.sites.get(id(self))
        if site is None:
            return original(self, *args, **kwargs)
        activations = session.activations
        visit = outer = activations.thread.visit
        if visit is None:
            visit = activations.thread.visit = activations.enter(site, self, args, kwargs) or IGNORED
        block = visit.block
        if site.role is Role.BLOCK:
            visit.block = site
        try:
            output = original(self, *args, **kwargs)
        finally:
            visit.block = block
            if outer is None:
                activations.thread.visit = None
        if outer is None or site.role is Role.BLOCK or (site.role is Role.PART and session.periodic):
            activations.leave(site, visit, output, outer is None)
        return output

    private.never_compile(call, or_callees=False)
    patches.replace(Module, "__call__", call)
    patches.surround(DistributedDataParallel, "__init__", "discovery", after=_wrapped)


@guarded("discovery")
def _discover(called: Module) -> None:
    # In the middle of a forward, FSDP has swapped the parameters.
    if state.session.activations.thread.visit is None and not private.in_backward():
        state.session.registry.meet(called)


def _wrapped(_: None, result: object, wrapper: DistributedDataParallel, *_args: Any, **_kwargs: Any) -> None:
    if result is not patches.FAILED:
        state.session.registry.add_wrapper(wrapper)
