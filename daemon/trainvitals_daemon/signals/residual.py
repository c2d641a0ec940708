"""The `stacks` and `cycles` tables: how the residual stream changes with depth, and from call to call."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainvitals.protocol import summary
from trainvitals.protocol.frames import NO_CYCLE
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.tensors import Tensors
from trainvitals_daemon.signals.rows import finished, number


class _Layer(NamedTuple):
    name: str
    known: bool
    # Its token norm and its variance.
    sizes: Floats


def stack_rows(tensors: Tensors) -> Iterator[Row]:
    for (stack, part), by_cycle in _arranged(tensors).items():
        for cycle, layers in by_cycle.items():
            with np.errstate(all="ignore"):
                ratios = layers[-1].sizes / layers[0].sizes if len(layers) > 1 else np.full(2, np.nan)
            values = map(number, (*_mean(layers).sizes, *ratios))
            figures = dict(zip(("token_norm", "var", "norm_ratio", "var_ratio"), values, strict=True))
            labels = {"stack": stack, "part": part or None, "cycle": None if cycle == NO_CYCLE else cycle}
            yield finished("stacks", labels, {"layers": len(layers)} | figures, _mean(layers).known)


def cycle_rows(tensors: Tensors) -> Iterator[Row]:
    for (stack, part), by_cycle in _arranged(tensors).items():
        calls: dict[str, list[_Layer]] = defaultdict(list)
        for layers in (layers for cycle, layers in by_cycle.items() if cycle != NO_CYCLE):
            for layer in (_mean(layers), *layers):
                calls[layer.name].append(layer)
        for name, cycles in calls.items():
            sizes = np.array([cycle.sizes for cycle in cycles])
            with np.errstate(all="ignore"):
                values = map(number, (*(sizes[-1] / sizes[0]), *(sizes.max(0) / sizes.min(0))))
            figures = dict(zip(("norm_ratio", "var_ratio", "norm_spread", "var_spread"), values, strict=True))
            labels = {"stack": stack, "part": part or None, "name": name or None}
            yield finished("cycles", labels, {"cycles": len(cycles)} | figures, _mean(cycles).known)


def _mean(layers: list[_Layer]) -> _Layer:
    return _Layer(
        "", all(layer.known for layer in layers), np.mean([layer.sizes for layer in layers], axis=0)
    )


def _arranged(tensors: Tensors) -> dict[tuple[str, str], dict[int, list[_Layer]]]:
    """By stack and part, and then by ascending cycle: the layers from first to last."""
    residual, keys = tensors.of_signal("residual"), tensors.index.keys
    figures = summary.statistics(residual.records)
    sizes = np.column_stack(
        [figures["token_norm"], np.where(figures["nonfinite"] > 0, np.nan, figures["var"])]
    )
    order = [(keys[it].cycle, keys[it].stage, keys[it].position.depth) for it in residual.ids]
    arranged: dict[tuple[str, str], dict[int, list[_Layer]]] = defaultdict(lambda: defaultdict(list))
    for row in sorted(range(len(order)), key=order.__getitem__):
        key = keys[residual.ids[row]]
        layer = _Layer(tensors.index.name(residual.ids[row]), bool(residual.known[row]), sizes[row])
        arranged[key.position.stack, key.position.part][key.cycle].append(layer)
    return arranged
