"""The `activation` and `activation_grad` signals, and the count of tokens.

What one outermost forward measures is held only by hooks on its graph, and joins the step when a
backward reaches it. Evaluation, generation and shape inference therefore never count.
"""

import threading
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from trainvitals import private
from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Measurement, Scaled, next_moment
from trainvitals.kernels.reading import Reading
from trainvitals.layouts import dtensor
from trainvitals.layouts.world import rank_and_world_size
from trainvitals.protocol.frames import NO_CYCLE, Entry
from trainvitals.signals.nested import first_float, tensors_in, token_count
from trainvitals.structure.sites import Role, Site

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session

PART = "activation"
_MAX_LOOSE = 1 << 14


@dataclass(slots=True, eq=False)
class Visit:
    """One outermost call."""

    site: Site | None
    training: bool = False
    moment: int = 0
    tokens: int | None = None
    reached: bool = False
    # The block whose call is under way.
    block: Site | None = None
    has_values: bool = False
    calls: dict[Site, int] = field(default_factory=dict)
    measurements: list[Measurement] = field(default_factory=list)
    # Calls made without grad. Reentrant checkpointing gives them a graph when it runs them again.
    graphless: list[tuple[Site, int]] = field(default_factory=list)


IGNORED = Visit(None)


class _Thread(threading.local):
    visit: Visit | None = None


class Activations:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self.thread = _Thread()
        self._values = "activation" in session.signals
        self._gradients = "activation_grad" in session.signals
        self._taps: dict[str, Site] = {}
        self._graphless: dict[Site, list[int]] = defaultdict(list)
        self._seen: set[Site] = set()
        self._loose: Visit | None = None
        # The forward that backward is now passing through.
        self.in_backward = Visit(None, reached=True)
        self._trains_in_eval_mode = True
        # Whether each forward since the last counted backward looked like training.
        self._forwards: set[bool] = set()
        self._after_evaluation = False

    @guarded(PART)
    def enter(self, site: Site, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Visit:
        """For an outermost call. The caller keeps the result in `thread.visit` until it returns."""
        if not (module.training and torch.is_grad_enabled()):
            self._session.poll()
        if private.in_backward() or self._session.muted or private.is_tracing():
            return IGNORED
        # Validation that forgot no_grad must not claim the step's late logs.
        trains = torch.is_grad_enabled() and (module.training or self._trains_in_eval_mode)
        if trains and not self._session.follows_thread():
            return IGNORED
        self._after_evaluation = not trains
        if not torch.is_grad_enabled():
            return IGNORED
        self._forwards.add(trains)
        if trains:
            self._session.begin("forward")
        return Visit(site, module.training, next_moment(), token_count(args, kwargs))

    @guarded(PART)
    def leave(self, site: Site, visit: Visit, output: object, outermost: bool) -> None:
        if visit is IGNORED:
            if site.role is not Role.OTHER and private.in_backward() and not self._session.muted:
                self._recomputed(site, output)
            return
        if site.role is Role.BLOCK or (site.role is Role.PART and self._session.periodic):
            self.observe(site, visit, first_float(output))
        if outermost:
            if (
                site.role is Role.ROOT
                and self._session.periodic
                and not (visit.has_values or self._session.settings.compiled_taps)
            ):
                # The whole model is compiled, or has no children, so this is the only edge.
                self.observe(site, visit, first_float(output, at_least=1))
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(partial(self._reached, visit))

    @guarded("tap")
    def tap(self, name: str, tensor: Tensor) -> None:
        visit = self.thread.visit
        if visit is not None:
            if visit is not IGNORED:
                self.observe(self.tap_site(name), visit, tensor)
        elif self._values and not (self._after_evaluation or self._session.muted or private.in_backward()):
            measurement = self.measure("activation", self.tap_site(name), NO_CYCLE, tensor)
            self._session.current_draft().measurements.append(measurement)

    def tap_site(self, name: str) -> Site:
        if name not in self._taps:
            registry = self._session.registry
            stage = registry.place.stages[0]
            module = registry.named.get((stage, name))
            shown = f"tap/{name}" if module and module.role in (Role.BLOCK, Role.PART) else str(name)
            self._taps[name] = Site(shown, Role.TAP, stage=stage)
        return self._taps[name]

    def is_evaluation(self) -> bool:
        """Attacks and saliency maps call backward on a model in eval mode."""
        return self._forwards == {False}

    def no_backward_counted(self) -> None:
        """An optimizer has stepped all the same, so what looked like evaluation was training."""
        if self.is_evaluation():
            self._trains_in_eval_mode = True
            self._forwards.clear()

    def before_backward(self) -> None:
        self._after_evaluation = False
        self._forwards.clear()
        self._graphless.clear()
        self._seen.clear()
        self.in_backward, self._loose = self._loose or Visit(None, reached=True), None

    def observe(self, site: Site, visit: Visit, tensor: Tensor | None) -> None:
        if tensor is None or private.is_transformed(tensor):
            return
        cycle = self.add_value(site, visit, tensor)
        if site.role is Role.BLOCK and self._gradients and not self._hook(site, visit, cycle, tensor):
            visit.graphless.append((site, cycle))

    def add_value(self, site: Site, visit: Visit, tensor: Tensor) -> int:
        """Returns the call's cycle."""
        cycle = visit.calls.get(site, 0)
        visit.calls[site] = cycle + 1
        visit.has_values |= site.role is not Role.TAP
        if self._values:
            visit.measurements.append(self.measure("activation", site, cycle, tensor))
        return cycle

    def loose_visit(self) -> Visit:
        """For a compiled function that calls the model. It lasts until the next backward."""
        if self._loose is None or len(self._loose.measurements) > _MAX_LOOSE:
            self._session.begin("forward")
            self._loose = Visit(None, training=True)
        return self._loose

    def measure(
        self, signal: str, site: Site, cycle: int, tensor: Tensor, scale: Reading | None = None
    ) -> Measurement:
        meter, registry = self._session.meter, self._session.registry
        share = dtensor.share_of(tensor)
        entry = site.entries.get((signal, cycle)) if share is dtensor.WHOLE else None
        if entry is None:
            # Peers whose pieces are known to differ report under their own ranks.
            known_piece = share.shards == dtensor.mesh_size(tensor) > 1
            shard = rank_and_world_size()[0] if known_piece else registry.place.data_index
            maybe_split = registry.tensor_parallel and not known_piece
            entry = meter.manifest.id_of(
                Entry(signal, site.name, cycle, site.stage, shard, 0, maybe_split, site.layer)
            )
            if share is dtensor.WHOLE:
                site.entries[signal, cycle] = entry
        by_token = site.whole_tokens and not share.splits_last_dimension and tensor.dim() > 0
        reading = meter.summarise([dtensor.local(tensor) if share.terms == 1 else None], by_token)
        return Measurement([entry], Scaled(reading, scale))

    def commit(self, visit: Visit) -> bool:
        """False outside a backward that trains, such as a saliency map's autograd.grad."""
        if not self._session.backward_trains():
            return False
        if visit is IGNORED:
            return True
        self.in_backward = visit
        if not visit.reached:
            visit.reached = True
            self._trains_in_eval_mode = not visit.training
            draft = self._session.draft
            draft.measurements += visit.measurements
            visit.measurements = []
            self._seen.update(visit.calls)
            for site, cycle in visit.graphless:
                self._graphless[site].append(cycle)
            if visit.tokens is not None:
                moment, count = draft.tokens.get(id(visit.site), (visit.moment, 0))
                draft.tokens[id(visit.site)] = (min(moment, visit.moment), count + visit.tokens)
        return True

    def add_gradient(self, site: Site, visit: Visit, cycle: int, gradient: Tensor | None) -> None:
        if self.commit(visit) and gradient is not None:
            scale = self._session.loss_scale
            self._session.draft.measurements.append(
                self.measure("activation_grad", site, cycle, gradient, scale)
            )

    def add_recomputed(self, site: Site, tensor: Tensor) -> None:
        if self._values and self._session.backward_trains():
            measurement = self.measure("activation", site, NO_CYCLE, tensor)
            # Backward meets outputs in the reverse of the order in which they were computed.
            measurement.moment *= -1
            self._session.draft.measurements.append(measurement)

    def _hook(self, site: Site, visit: Visit, cycle: int, tensor: Tensor) -> bool:
        """Hooks the graph's node, not the tensor: that leaves nothing on what the script may save."""
        if tensor.grad_fn is None:
            return False
        tensor.grad_fn.register_prehook(partial(self._gradient, site, visit, cycle, tensor.output_nr))
        return True

    def _recomputed(self, site: Site, output: object) -> None:
        tensor = first_float(output)
        if tensor is None or site.role is not Role.BLOCK or not self._session.backward_trains():
            return
        if self._graphless.get(site):
            self._hook(site, IGNORED, self._graphless[site].pop(), tensor)
        elif site not in self._seen:
            # The script checkpoints blocks outside any module call, so this is their only run with grad.
            self.add_recomputed(site, tensor)
            if self._gradients:
                self._hook(site, IGNORED, NO_CYCLE, tensor)

    @guarded(PART)
    def _gradient(
        self, site: Site, visit: Visit, cycle: int, index: int, gradients: tuple[Tensor, ...]
    ) -> None:
        self.add_gradient(site, visit, cycle, gradients[index])
        self.in_backward.block = site

    @guarded(PART)
    def _reached(self, visit: Visit, _gradients: object) -> None:
        self.commit(visit)
