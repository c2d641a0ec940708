"""The `activation`, `activation_input` and `activation_grad` signals."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from trainvitals import notices, private
from trainvitals.boundary import guarded
from trainvitals.cycle.measurement import Measurement
from trainvitals.cycle.passes import IGNORED, Call, Visit
from trainvitals.protocol.frames import NO_CYCLE
from trainvitals.protocol.selection import DEFAULT, matches
from trainvitals.signals.collector import Collector
from trainvitals.signals.nested import first_float, float_inputs
from trainvitals.structure.sites import Role, Site

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

VALUE, INPUT, GRADIENT = "activation", "activation_input", "activation_grad"


class Activations(Collector):
    signals = (VALUE, INPUT, GRADIENT)

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._passes = session.passes
        self._taps: dict[str, Site] = {}
        self._values = False
        # The sites that are read on every step, and those of them whose gradient is.
        self._targets: set[Site] = set()
        self._graded: set[Site] = set()

    def arrange(self, sites: Sequence[Site]) -> None:
        signals, globs = self.session.panel.signals, self.session.panel.selection.targets
        self._values = VALUE in signals
        usual, named = DEFAULT in globs, [glob for glob in globs if glob != DEFAULT]
        self._targets = {
            site
            for site in sites
            if (usual and site.role is Role.BLOCK)
            or (site.role is not Role.ROOT and matches(site.name, named))
        }
        self._graded = self._targets if GRADIENT in signals else set()
        for site in sites:
            if site in self._targets or (usual and site.role is Role.PART):
                site.watch(self._entered if INPUT in signals else None, self._left, site in self._targets)
            elif site.role is Role.ROOT and self._values and matches(site.name, named):
                site.watch(after=partial(self._left_root, True), always=True)
            elif (
                site.role is Role.ROOT and self._values and usual and not self.session.settings.compiled_taps
            ):
                site.watch(after=partial(self._left_root, False))

    @guarded("tap")
    def tap(self, name: str, tensor: object) -> None:
        visit = self._passes.thread.visit
        if not isinstance(tensor, Tensor):
            notices.note(f"tap({name!r}, ...) is left out: expected a tensor.")
        elif visit is None:
            if self._values and self._passes.takes_loose_values():
                measurement = self.measure(VALUE, self.tap_site(name), NO_CYCLE, tensor)
                self.session.journal.current().measurements.append(measurement)
        elif visit is not IGNORED:
            self.add_tap(self.tap_site(name), visit, tensor)

    def tap_site(self, name: str) -> Site:
        if name not in self._taps:
            registry = self.session.registry
            stage = registry.place.stages[0]
            module = registry.named.get((stage, name))
            is_taken = module is not None and (
                module.role in (Role.BLOCK, Role.PART) or module in self._targets
            )
            self._taps[name] = Site(f"tap/{name}" if is_taken else str(name), Role.TAP, stage=stage)
        return self._taps[name]

    def add_tap(self, site: Site, visit: Visit, tensor: Tensor) -> None:
        if self._values and not private.is_transformed(tensor):
            visit.measurements.append(self.measure(VALUE, site, visit.count(site), tensor))

    @guarded(GRADIENT)
    def add_gradient(self, site: Site, visit: Visit, cycle: int, gradient: Tensor | None) -> None:
        if self._passes.commit(visit) and gradient is not None and site in self._graded:
            self._add_in_backward(self.measure(GRADIENT, site, cycle, gradient, self.session.loss_scale))

    def add_recomputed(self, site: Site, tensor: Tensor) -> None:
        if self._values and site.watchers[True] and self.session.backward_trains():
            measurement = self.measure(VALUE, site, NO_CYCLE, tensor)
            # Backward meets outputs in the reverse of the order in which they were computed.
            measurement.moment *= -1
            self._add_in_backward(measurement)

    @guarded(VALUE)
    def recomputed(self, site: Site, output: object) -> None:
        """For a call that is no part of a training forward, which in backward is a checkpoint's."""
        if not (site in self._targets and private.in_backward() and self.session.backward_trains()):
            return
        if (tensor := first_float(output)) is None:
            return
        if self._passes.graphless.get(site):
            self._hook(site, IGNORED, self._passes.graphless[site].pop(), tensor)
        elif site not in self._passes.seen:
            # The script checkpoints blocks outside any module call, so this is their only run with grad.
            self.add_recomputed(site, tensor)
            if site in self._graded:
                self._hook(site, IGNORED, NO_CYCLE, tensor)

    @guarded(INPUT)
    def _entered(self, call: Call) -> None:
        tensor = next(float_inputs(call.args, call.kwargs), None)
        if tensor is not None and not private.is_transformed(tensor):
            call.visit.measurements.append(self.measure(INPUT, call.site, call.cycle, tensor))

    @guarded(VALUE)
    def _left(self, call: Call) -> None:
        self._observe(call, first_float(call.output))

    @guarded(VALUE)
    def _left_root(self, asked_for: bool, call: Call) -> None:
        # Where the whole model is compiled, or has no children, this is the only edge.
        if call.site is call.visit.site and (asked_for or not call.visit.has_values):
            self._observe(call, first_float(call.output, at_least=1))

    def _observe(self, call: Call, tensor: Tensor | None) -> None:
        if tensor is None or private.is_transformed(tensor):
            return
        site, visit = call.site, call.visit
        visit.has_values = True
        if self._values:
            visit.measurements.append(self.measure(VALUE, site, call.cycle, tensor))
            call.record = visit.measurements[-1].result
        if site in self._graded and not self._hook(site, visit, call.cycle, tensor):
            visit.graphless.append((site, call.cycle))

    def _add_in_backward(self, measurement: Measurement) -> None:
        measurement.forward = self._passes.in_backward.key
        self.session.journal.draft.measurements.append(measurement)

    def _hook(self, site: Site, visit: Visit, cycle: int, tensor: Tensor) -> bool:
        """Hooks the graph's node, not the tensor: that leaves nothing on what the script may save."""
        if tensor.grad_fn is None:
            return False
        tensor.grad_fn.register_prehook(partial(self._gradient, site, visit, cycle, tensor.output_nr))
        return True

    @guarded(GRADIENT)
    def _gradient(
        self, site: Site, visit: Visit, cycle: int, index: int, gradients: tuple[Tensor, ...]
    ) -> None:
        self.add_gradient(site, visit, cycle, gradients[index])
        if site.role is Role.BLOCK:
            self._passes.in_backward.block = site
