"""The `param` signal and the optimizer's state, read just after a step."""

import re
from collections import defaultdict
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
def measure_weights(meter: Meter, trainee: Trainee, with_frozen: bool, draft: Draft) -> None:
    holdings = trainee.holdings + trainee.frozen if with_frozen else trainee.holdings
    meter.take("param", trainee, [(held, held.cut(held.tensor)) for held in holdings]).add_to(draft)


@guarded("optimizer state")
def measure_state(
    meter: Meter, trainee: Trainee, optimizers: Sequence[Optimizer], signals: frozenset[str], draft: Draft
) -> None:
    """`optimizers` are the trainee's own and those that it stepped, which may keep the state."""
    by_key: dict[object, list[tuple[Holding, Tensor]]] = defaultdict(list)
    for optimizer in optimizers:
        # Hashing a tensor runs Python code; looking up its id does not.
        states = {id(tensor): state for tensor, state in optimizer.state.items()}
        for holding in trainee.holdings:
            for key, value in states.get(id(holding.tensor), {}).items():
                if key not in _COUNTERS and isinstance(value, Tensor) and _describes(value, holding):
                    by_key[key].append((holding, holding.cut(value)))
    draft.signals.update(signals.intersection(_ADAM))
    for key, tensors in by_key.items():
        if (key if key in _ADAM else "exp_avg") in signals:
            meter.take(_signal_name(key), trainee, tensors).add_to(draft)


def _describes(state: Tensor, holding: Holding) -> bool:
    """Quantised state holds codes, and a factored statistic of one shard is no shard of the whole's."""
    if not (state.is_floating_point() or state.is_complex()):
        return False
    whole = holding.shards == 1 and holding.span is None
    if (whole and state.dim() > 0) or state.shape == holding.tensor.shape:
        return True
    return state.dim() > 0 and dtensor.is_dtensor(state) and dtensor.share_of(state).terms == 1


def _signal_name(key: object) -> str:
    name = re.sub(r"[^a-z0-9_]", "_", str(key).lower())[:56]
    clashes = name in SIGNALS and name not in _ADAM
    return name if name[:1].isalpha() and not clashes else f"state_{name}"
