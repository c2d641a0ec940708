"""Adds our operators to a graph while the compiler traces a module call.

Deciding here, rather than in traced Python, adds no guard, and leaves no hook on the model.
"""

import functools
import operator
from typing import Any

import torch
from torch.nn import Module

import trainvitals
from trainvitals import notices, private
from trainvitals.compiled.paths import FROM_BLOCK, FROM_ROOT
from trainvitals.cycle.passes import IGNORED
from trainvitals.hooks import patches, state
from trainvitals.layouts.survey import Declared, survey
from trainvitals.protocol.frames import NO_STAGE
from trainvitals.structure.sites import Role, Site, mark_out

PART = "compiled regions"
# Other backends translate every operator, and know none of ours.
_BACKENDS = ("inductor", "aot_eager", "eager")

_ADDITIONS = (operator.add, operator.iadd, torch.add, "add", "add_")

_UNSEEN = (
    "inside torch.compile regions, forward values are not read, nor gradients at any but pre-norm blocks, "
    "since that would change rounding. TRAINVITALS_COMPILED_TAPS=1 reads them."
)
_UNSUPPORTED = (
    "this torch, compiler backend or use of CUDA graphs allows nothing to be read inside compiled regions."
)


def install() -> None:
    patches.once_imported("torch._dynamo", PART, _patch)


def _patch(dynamo: Any) -> None:
    variable = dynamo.variables.UnspecializedNNModuleVariable
    original = variable.call_function
    installed = trainvitals._calls

    @functools.wraps(original)
    def call_function(self: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, tracer, *args, **kwargs)
        if trainvitals._calls is not installed or PART in notices.failed_parts:
            return result
        try:
            return _observed(dynamo.variables, tracer, self.value, result)
        except Exception as error:  # noqa: BLE001 - `guarded` stands aside while compiling
            notices.fail(PART, error)
            return result

    patches.replace(variable, "call_function", call_function)


def _observed(variables: Any, tracer: Any, module: Module, result: Any) -> Any:
    session = state.session
    if tracer.output.export or private.is_exporting() or (found := _find(tracer, module)) is None:
        return result
    site, relative = found
    session.panel.note_compiled()
    is_tuple = type(result) is variables.TupleVariable and bool(result.items)
    output = (result.items[0] if is_tuple else result).realize()
    example = (
        output.as_proxy().node.meta["example_value"] if type(output) is variables.TensorVariable else None
    )
    if example is None or not example.is_floating_point() or private.is_transformed(example):
        return result
    if not torch.is_grad_enabled() and _is_evaluation():
        return result
    if not _takes_operators(tracer) or type(example).__name__ != "FakeTensor":
        notices.note(_UNSUPPORTED)
        return result
    from trainvitals.compiled.operators import operators

    def call(target: Any, tensor: Any, *constants: object) -> Any:
        arguments = [tensor, *map(variables.ConstantVariable.create, constants)]
        return variables.TorchInGraphFunctionVariable(target).call_function(tracer, arguments, {})

    path = FROM_BLOCK + relative if relative else FROM_ROOT + site.name.removeprefix(site.prefix)
    taps = session.settings.compiled_taps and "activation" in session.panel.signals
    checkpointed = len(tracer.output.tracers) > 1
    if taps and not checkpointed:
        call(operators.value.default, output.call_method(tracer, "detach", [], {}), path)
    elif not taps and "activation" in session.panel.signals:
        notices.note(_UNSEEN)
    # A pre-norm residual stream's gradient is written to memory anyway. Reading any other, as after a
    # post-norm block or a convolution, undoes a fusion and changes bits.
    is_safe = (site.is_layer and output.as_proxy().node.target in _ADDITIONS) or (
        session.settings.compiled_taps and site.role is Role.BLOCK
    )
    gradient = is_safe and "activation_grad" in session.panel.signals and not relative
    if example.requires_grad and (gradient or (taps and checkpointed)):
        output = call(operators.watch.default, output, path, gradient, taps and checkpointed)
        return variables.TupleVariable([output, *result.items[1:]]) if is_tuple else output
    return result


def _find(tracer: Any, module: Module) -> tuple[Site, str] | None:
    """The module's site, and its path within the block being called, if it is in one."""
    session = state.session
    if session.registry.stale:
        with private.no_dispatch_modes():
            session.registry.refresh()
    site, visit = session.registry.all_sites.get(id(module)), session.passes.thread.visit
    if site is not None:
        if site.role not in (Role.BLOCK, Role.PART) or (visit and visit.block is site):
            return None
        inside = visit.block.name + "." if visit and visit.block else None
        return site, site.name.removeprefix(inside) if inside else ""
    # The graph of a copy, or of a model that has no optimizer yet, may later serve the trained one.
    sites = tracer.output.__dict__.setdefault("_trainvitals_sites", {})
    for root in tracer.output.root_tx.f_locals.values():
        if (
            issubclass(type(root), Module)
            and id(root) not in sites
            and id(root) not in session.registry.all_sites
        ):
            sites[id(root)] = None
            with private.no_dispatch_modes():
                sites.update(
                    (id(each), site) for each, site in mark_out(survey(root, Declared()), "", NO_STAGE)
                )
    site = sites.get(id(module))
    return (site, "") if site is not None and site.role in (Role.BLOCK, Role.PART) else None


def _is_evaluation() -> bool:
    """As opposed to cycles that a training forward runs without grad."""
    return state.session.passes.thread.visit in (None, IGNORED)


def _takes_operators(tracer: Any) -> bool:
    if not private.HAS_ORDERED_OPERATORS:
        return False
    backend = tracer.output.compiler_fn
    # Under DDP it is a method of the object that splits the graph.
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)
    name = getattr(backend, "_compiler_name", None)
    options = backend.get_compiler_config() if hasattr(backend, "get_compiler_config") else None
    plain_nesting = all(
        item.source_target in (None, torch.ops.higher_order.tag_activation_checkpoint)
        for item in tracer.output.tracers
    )
    return name in _BACKENDS and plain_nesting and not (options or {}).get("triton.cudagraphs")
