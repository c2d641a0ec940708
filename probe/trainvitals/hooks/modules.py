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
from trainvitals.cycle.passes import IGNORED, Call
from trainvitals.hooks import patches, state
from trainvitals.private import is_compiling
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
        passes = session.passes
        visit = outer = passes.thread.visit
        if visit is None:
            visit = passes.thread.visit = passes.enter(site, self, args, kwargs) or IGNORED
        block, output = visit.block, None
        if site.role is Role.BLOCK:
            visit.block = site
        # Any function of ours that this called outside the boundary would be compiled.
        watchers = None if visit is IGNORED else site.watchers[session.panel.periodic]
        if watchers:
            cycle = visit.calls.get(site, 0)
            visit.calls[site] = cycle + 1
            watched = Call(site, visit, cycle, args, kwargs, self.training)
            for watcher in watchers.before:
                watcher(watched)
        try:
            output = original(self, *args, **kwargs)
        finally:
            visit.block = block
            if outer is None:
                passes.thread.visit = None
            if watchers:
                watched.output = output
                for watcher in watchers.after:
                    watcher(watched)
            if outer is None and visit is not IGNORED:
                passes.leave(visit, output)
        if visit is IGNORED and site.watchers[False]:
            session.panel.activations.recomputed(site, output)
        return output

    private.never_compile(call, or_callees=False)
    patches.replace(Module, "__call__", call)
    patches.surround(DistributedDataParallel, "__init__", "discovery", after=_wrapped)


@guarded("discovery")
def _discover(called: Module) -> None:
    # In the middle of a forward, FSDP has swapped the parameters.
    if state.session.passes.thread.visit is None and not private.in_backward():
        state.session.registry.meet(called)


def _wrapped(_: None, result: object, wrapper: DistributedDataParallel, *_args: Any, **_kwargs: Any) -> None:
    if result is not patches.FAILED:
        state.session.registry.add_wrapper(wrapper)
