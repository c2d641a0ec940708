"""The `param` signal and the optimizer's state, read just after a step."""

import itertools
import re
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.trainee import Trainee
from trainvitals.layouts import dtensor
from trainvitals.layouts.holding import Holding
from trainvitals.protocol.catalogue import SIGNALS
from trainvitals.signals.meter import Meter

_ADAM = ("exp_avg", "exp_avg_sq")
# Scalars of the schedule, which look like state beside a parameter of one element.
_COUNTERS = ("step", "eta", "mu", "mu_product")


@guarded("param")
def measure_weights(meter: Meter, trainee: Trainee, frozen: list[Holding], draft: Draft) -> None:
    holdings = trainee.holdings + frozen
    meter.take("param", trainee, holdings, [held.cut(held.tensor) for held in holdings]).add_to(draft)


@guarded("optimizer state")
def measure_state(
    meter: Meter, trainee: Trainee, optimizers: Sequence[Optimizer], signals: frozenset[str], draft: Draft
) -> None:
    """`optimizers` are the trainee's own and those that it stepped, which may keep the state."""
    # Hashing a tensor runs Python code; looking up its id does not.
    by_id = {id(tensor): state for each in optimizers for tensor, state in each.state.items() if state}
    states = [by_id.get(id(holding.tensor), {}) for holding in trainee.holdings]
    draft.signals.update(signals.intersection(_ADAM))
    for key in dict.fromkeys(itertools.chain.from_iterable(states)):
        if key not in _COUNTERS and (key if key in _ADAM else "exp_avg") in signals:
            tensors = [
                _part(state.get(key), held) for held, state in zip(trainee.holdings, states, strict=True)
            ]
            if any(tensor is not None for tensor in tensors):
                meter.take(_signal_name(key), trainee, trainee.holdings, tensors).add_to(draft)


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
