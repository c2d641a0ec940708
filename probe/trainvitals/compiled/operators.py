"""The operators that stand in a compiled graph, and what they do when it runs.

A graph names modules only by path. It may be reused for another block or a copy of the model, so the
path is looked up at run time, from the call that is under way or that backward has just reached.
"""

from typing import Any

import torch
from torch import Tensor

from trainvitals import private
from trainvitals.boundary import guarded
from trainvitals.compiled.paths import EXPERTS, FROM_BLOCK, TAP
from trainvitals.compiled.tracing import PART
from trainvitals.cycle.passes import IGNORED, Call, Visit
from trainvitals.hooks import state
from trainvitals.protocol.frames import NO_CYCLE, NO_STAGE
from trainvitals.structure.sites import Role, Site

_library = torch.library.Library("trainvitals", "DEF")
_library.define("value(Tensor output, str path) -> ()")
_library.define("recomputed(Tensor output, str path) -> ()")
_library.define("gradient(Tensor gradient, str path) -> ()")
_library.define("watch(Tensor output, str path, bool gradient, bool recomputed) -> Tensor")
operators: Any = torch.ops.trainvitals


class _Watch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor, path: str, gradient: bool, recomputed: bool) -> Tensor:
        context.path, context.gradient = path, gradient
        # A checkpointed region can hold no effect in forward, so its values are read when it runs again.
        context.save_for_backward(*[output] * recomputed)
        # A view could not be modified in place afterwards. The compiler drops the copy.
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        for output in context.saved_tensors:
            operators.recomputed(output.detach(), context.path)
        if context.gradient:
            operators.gradient(gradient.detach(), context.path)
        return gradient, None, None, None


def _site(path: str, visit: Visit) -> Site | None:
    session, origin = state.session, visit.block if path[0] == FROM_BLOCK else visit.site
    if path[0] == FROM_BLOCK:
        key = origin and (origin.stage, origin.name + path)
    else:
        key = (origin.stage, origin.prefix + path[1:]) if origin else (NO_STAGE, path[1:])
    site = key and session.registry.named.get(key)
    return site if site and (site.role is not Role.PART or session.panel.periodic) else None


@guarded(PART)
def _value(output: Tensor, path: str) -> None:
    passes, panel = state.session.passes, state.session.panel
    if passes.thread.visit is IGNORED or private.in_backward():
        return
    visit = passes.thread.visit or passes.loose_visit()
    if path[0] == TAP:
        panel.activations.add_tap(panel.activations.tap_site(path[1:]), visit, output)
    elif path[0] == EXPERTS:
        panel.experts.report(path[1:], output, visit)
    elif (site := _site(path, visit)) and (watchers := site.watchers[panel.periodic]):
        call = Call(site, visit, visit.count(site), output=output)
        for watcher in watchers.after:
            watcher(call)


@guarded(PART)
def _recomputed(output: Tensor, path: str) -> None:
    if site := _site(path, state.session.passes.in_backward):
        state.session.panel.activations.add_recomputed(site, output)


@guarded(PART)
def _gradient(gradient: Tensor, path: str) -> None:
    visit = state.session.passes.in_backward
    if site := _site(path, visit):
        state.session.panel.activations.add_gradient(site, visit, NO_CYCLE, gradient)


for _name, _run in (("value", _value), ("recomputed", _recomputed), ("gradient", _gradient)):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"trainvitals::{_name}", lambda *_: None, lib=_library)
    private.keep_in_order(_library, f"trainvitals::{_name}")
_library.impl("watch", _Watch.apply, "CompositeImplicitAutograd")
