"""The `param` signal and the optimizer's state, read just after a step."""

import itertools
import re

from torch import Tensor

from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.trainee import Stepping
from trainvitals.layouts import dtensor
from trainvitals.layouts.holding import Holding
from trainvitals.protocol.catalogue import SIGNALS
from trainvitals.protocol.selection import matches
from trainvitals.signals.collector import Collector

_ADAM = ("exp_avg", "exp_avg_sq")
# Scalars of the schedule, which look like state beside a parameter of one element.
_COUNTERS = ("step", "eta", "mu", "mu_product")


class Weights(Collector):
    signals = ("param",)

    @guarded("param")
    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        frozen = self.session.registry.frozen() if stepping.leads else []
        globs = self.session.panel.selection.parameters
        holdings = stepping.trainee.chosen + [held for held in frozen if matches(held.name, globs)]
        weights = [held.cut(held.tensor) for held in holdings]
        self.session.meter.take("param", stepping.trainee, holdings, weights).add_to(draft)


class OptimizerState(Collector):
    signals = _ADAM

    @guarded("optimizer state")
    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        trainee, states, signals = stepping.trainee, self.states_of(stepping), self.session.panel.signals
        draft.signals.update(signals.intersection(_ADAM))
        for key in dict.fromkeys(itertools.chain.from_iterable(states)):
            if key not in _COUNTERS and (key if key in _ADAM else "exp_avg") in signals:
                tensors = [
                    _part(state.get(key), held) for held, state in zip(trainee.chosen, states, strict=True)
                ]
                if any(tensor is not None for tensor in tensors):
                    self.session.meter.take(_signal_name(key), trainee, trainee.chosen, tensors).add_to(draft)


def _part(state: object, holding: Holding) -> Tensor | None:
    """Quantised state holds codes, and a factored statistic of one shard is no shard of the whole's."""
    if not (isinstance(state, Tensor) and (state.dtype.is_floating_point or state.is_complex())):
        return None
    if holding.shards == 1 and holding.span is None and state.ndim:
        return state
    if state.shape == holding.tensor.shape:
        return holding.cut(state)
    return state if state.ndim and dtensor.is_dtensor(state) and dtensor.share_of(state).terms == 1 else None


def _signal_name(key: object) -> str:
    name = re.sub(r"[^a-z0-9_]", "_", str(key).lower())[:56]
    clashes = name in SIGNALS and name not in _ADAM
    return name if name[:1].isalpha() and not clashes else f"state_{name}"
