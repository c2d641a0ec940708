"""The `audit` signal. A dispatch mode runs each operator of forward and backward a second time.

Entering and leaving the mode is not `guarded`, since that sets all modes aside and puts them back.
"""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainvitals import notices, private
from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.passes import Call
from trainvitals.cycle.trainee import Stepping
from trainvitals.kernels.rerun import TOLERANCES, Rerun
from trainvitals.kernels.summarise import is_readable
from trainvitals.layouts import dtensor
from trainvitals.protocol.proofs import Audited, audit_verdict
from trainvitals.signals.collector import Collector
from trainvitals.signals.nested import nodes_behind
from trainvitals.structure.sites import Role, Site
from trainvitals.transport.manifest import fit_name

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

SIGNAL = "audit"
_WORST_KEPT = 8
# Of an operator's arguments. The host needs about 40 bytes for each.
_MAX_ELEMENTS = 1 << 27
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem")
# Their results, or the arguments that they overwrite, may be whatever the memory held.
_UNINITIALISED = ("empty", "resize", "set_", "record_stream")
# Under any dispatch mode torch works these gradients out in another way, which rounds differently.
_OTHER_FORMULA = ("ProdBackward", "CumprodBackward", "MaskedFillBackward1")
_COMPILED = "`audit` is off in a process that uses torch.compile, whose code it would replace."


class _Mode(TorchDispatchMode):
    def __init__(self, audit: "Audit") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._audit = audit

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(dtensor.is_dtensor(it) for it in tree_leaves((args, kwargs))):
            # It comes back as operators on its local tensors.
            return NotImplemented
        prepared = self._audit.before_operator(operator, args, kwargs)
        result = operator(*args, **kwargs)
        if prepared is not None:
            self._audit.after_operator(operator, *prepared, _written(operator, args, kwargs, result))
        return result


class Audit(Collector):
    signals = (SIGNAL,)

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._is_on = False
        self._operators: dict[tuple[str, str], Audited] = {}

    def arrange(self, sites: Sequence[Site]) -> None:
        self._is_on = self.is_on()
        for site in (site for site in sites if site.role is not Role.INNER):
            site.watch(self._entered, self._left)

    def enter_backward(self, roots: object) -> ExitStack | None:
        if not self._is_on:
            return None
        stack = ExitStack()
        self._spare_nodes(roots, stack)
        # A reentrant checkpoint's backward is under the outer one's mode.
        if not private.in_backward() and (mode := self._enter()):
            stack.push(mode)
        return stack

    @guarded(SIGNAL)
    def _spare_nodes(self, roots: object, stack: ExitStack) -> None:
        for node in nodes_behind(roots):
            if node.name().startswith(_OTHER_FORMULA):
                aside: list[Any] = []
                stack.enter_context(
                    node.register_prehook(functools.partial(self._set_aside, node.name(), aside))
                )
                stack.enter_context(node.register_hook(functools.partial(_put_back, aside)))

    def _set_aside(self, name: str, aside: list[Any], *_gradients: Any) -> None:
        if isinstance(private.current_dispatch_mode(), _Mode):
            aside.append(private.pop_dispatch_mode())
            _skipped(self._count("backward", name), "watching it would change its result")

    def _count(self, phase: Literal["forward", "backward"], name: str) -> Audited:
        audited = self._operators.setdefault((phase, name), Audited(phase, name))
        audited.calls += 1
        return audited

    def _enter(self) -> TorchDispatchMode | None:
        """The caller must leave what this returns."""
        if not self._is_on or SIGNAL in notices.failed_parts or private.is_tracing():
            return None
        if private.uses_compiler():
            notices.note(_COMPILED)
            return None
        mode: Any = _Mode(self)
        return mode.__enter__()  # type: ignore[no-any-return]

    def _entered(self, call: Call) -> None:
        if call.site is call.visit.site and not call.cycle:
            call.visit.kept[SIGNAL, call.cycle] = self._enter()

    def _left(self, call: Call) -> None:
        if call.site is call.visit.site and (mode := call.visit.kept.pop((SIGNAL, call.cycle), None)):
            mode.__exit__(None, None, None)

    @guarded(SIGNAL)
    def before_operator(self, operator: Any, args: Any, kwargs: Any) -> tuple[Audited, Rerun] | None:
        tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor)]
        is_collective = operator.namespace in _COLLECTIVES
        is_random = torch.Tag.nondeterministic_seeded in operator.tags and _draws(operator, args, kwargs)
        computes = any(it.dtype in TOLERANCES for it in tensors) and not operator.is_view
        if any(word in operator.__name__ for word in _UNINITIALISED) or not (
            computes or is_collective or is_random
        ):
            return None
        audited = self._count("backward" if private.in_backward() else "forward", fit_name(str(operator)))
        if is_collective or is_random:
            _skipped(audited, "collective" if is_collective else "random")
        elif not all(map(is_readable, tensors)):
            _skipped(audited, "its tensors cannot be read")
        elif sum(it.numel() for it in tensors) > _MAX_ELEMENTS:
            _skipped(audited, "too large")
        else:
            return audited, Rerun(operator, args, kwargs)
        return None

    @guarded(SIGNAL)
    def after_operator(self, operator: Any, audited: Audited, rerun: Rerun, results: list[Any]) -> None:
        passes = self.session.passes
        block = (passes.thread.visit or passes.in_backward).block
        try:
            found = list(
                rerun.deviations(
                    results, functools.partial(_written, operator), fit_name(block.name) if block else ""
                )
            )
        except Exception as error:  # noqa: BLE001 - any operator may refuse the CPU or float64 in a way of its own
            _skipped(audited, f"no reference: {type(error).__name__}")
            return
        if not found:
            _skipped(audited, "no floating-point result")
        audited.failed += not all(it.passed for it in found)
        audited.worst = sorted([*audited.worst, *found], key=lambda it: -it.excess)[:_WORST_KEPT]

    @guarded(SIGNAL)
    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        audited, self._operators = list(self._operators.values()), {}
        draft.testimony.audited += audited
        if audited:
            failed = [f"{it.operator} in {it.phase}" for it in audited if it.failed]
            checked = sum(audit_verdict(it.calls, it.failed, it.skipped) != "skipped" for it in audited)
            verdict = f"FAILED: {', '.join(failed)}" if failed else "all pass" if checked else "no verdict"
            counts = f"{checked} operators checked, {len(audited) - checked} skipped"
            notices.say(f"audit of step {draft.step}: {counts}; {verdict}")


def _put_back(aside: list[Any], *_gradients: Any) -> None:
    if aside:
        private.push_dispatch_mode(aside.pop())


for _watcher in (Audit._entered, Audit._left, Audit._set_aside, _put_back):
    private.never_compile(_watcher, or_callees=True)


def _skipped(audited: Audited, reason: str) -> None:
    audited.skipped, audited.reason = audited.skipped + 1, reason


def _arguments(operator: Any, args: Any, kwargs: Any) -> dict[Any, Any]:
    """By the schema's own description of each."""
    schema = private.schema_of(operator)
    return {
        it.name: (it, args[at] if at < len(args) else kwargs.get(it.name, it.default_value))
        for at, it in enumerate(schema)
    }


def _draws(operator: Any, args: Any, kwargs: Any) -> bool:
    """Fused attention is random only with dropout."""
    arguments = _arguments(operator, args, kwargs)
    return "dropout_p" not in arguments or bool(arguments["dropout_p"][1])


def _written(operator: Any, args: Any, kwargs: Any, result: Any) -> list[Any]:
    """What it returned or, if that is nothing, the arguments that it overwrote."""
    if result is not None:
        return tree_leaves(result)
    arguments = _arguments(operator, args, kwargs).values()
    return tree_leaves([value for it, value in arguments if it.alias_info and it.alias_info.is_write])
