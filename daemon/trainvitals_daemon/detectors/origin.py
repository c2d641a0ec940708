"""Finds the first tensor of a step that was not finite, or far larger than in the healthy steps before."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from trainvitals.protocol.summary import Floats, Mask
from trainvitals_daemon.detectors.flows import (
    BACKWARD,
    FORWARD,
    GRADIENT,
    OWN_GRADIENT,
    Flow,
    flow_of,
    sizes_of,
)
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.step import MergedStep

# Times the usual. A larger outlier raises the bar to its root, so that no chance wobble is blamed.
OUTLYING = 3.0


class Origin(NamedTuple):
    kind: int
    tensor: int
    # Infinite for a tensor that is not finite.
    ratio: float
    micro_batch: int
    # Those on which it began. Empty where ranks show only what a reduction has given them.
    ranks: list[int]
    # In backward: the layer within which it arose, if that came before the tensor's own.
    within: int | None = None


def find_origin(merged: MergedStep, healthy: Sequence[MergedStep], nonfinite: bool) -> Origin | None:
    assert merged.tensors is not None
    index = merged.tensors.index
    flows = {rank.number: flow_of(rank, index) for rank in merged.ranks}
    ratios = {rank: _ratios(flow, rank, healthy, index) for rank, flow in flows.items()}
    _compare_own_gradients(flows, ratios, index)
    # Another node's daemon has merged its ranks' gradients, so they stand as those of no rank.
    flows[-1] = _merged_gradients(merged)
    ratios[-1] = np.where(np.isinf(flows[-1].sizes), np.inf, np.nan)
    for kind in (FORWARD, BACKWARD, OWN_GRADIENT, GRADIENT)[: None if nonfinite else -1]:
        bar = _bar((ratios[rank][flow.kinds == kind] for rank, flow in flows.items()), nonfinite)
        abnormal = {rank: (flow.kinds == kind) & (ratios[rank] >= bar) for rank, flow in flows.items()}
        firsts = {rank: _first(flows[rank], mask, index) for rank, mask in abnormal.items() if mask.any()}
        if firsts:
            rank = min(firsts, key=firsts.__getitem__)
            flow, row = flows[rank], firsts[rank][-1]
            # A rank that it reached later, through a collective or by chance, is not where it began.
            ranks = [other for other, first in firsts.items() if first[:-1] == firsts[rank][:-1]]
            origin = Origin(
                kind, int(flow.tensors[row]), ratios[rank][row], int(flow.micro_batches[row]), ranks
            )
            if kind == BACKWARD:
                return origin._replace(within=_layer_before(origin, flow, merged, healthy, nonfinite))
            return origin._replace(ranks=[]) if kind == GRADIENT else origin
    return None


def usual(values: Iterable[Floats], length: int) -> Floats:
    """The median of each element, over the arrays that know it. NumPy's own would hold up the alert."""
    ordered = np.sort([np.full(length, np.nan), *values], axis=0)
    known, elements = (~np.isnan(ordered)).sum(0), np.arange(length)
    middle: Floats = ordered[(known - 1) // 2, elements] / 2 + ordered[known // 2, elements] / 2
    return middle


@np.errstate(all="ignore")
def _ratios(flow: Flow, rank: int, healthy: Sequence[MergedStep], index: TensorIndex) -> Floats:
    own = (each for merged in healthy for each in merged.ranks if each.number == rank)
    before = usual((flow_of(each, index).sizes_by_tensor(index) for each in own), len(index.keys))
    return _over(flow.sizes, before[flow.tensors])


@np.errstate(all="ignore")
def _over(sizes: Floats, before: Floats) -> Floats:
    """A tensor that always holds an infinity, as a mask does, is not abnormal."""
    finite = np.where((before > 0) & (before < np.inf), np.minimum(sizes / before, 1e300), np.nan)
    return np.where(np.isinf(sizes), np.where(np.isinf(before), np.nan, np.inf), finite)


def _compare_own_gradients(flows: dict[int, Flow], ratios: dict[int, Floats], index: TensorIndex) -> None:
    """`grad_local` often comes on only with the incident. Then the quietest rank is the measure."""
    least: dict[tuple[int, str], float] = {}
    rows = {rank: np.flatnonzero(flow.kinds == OWN_GRADIENT) for rank, flow in flows.items()}
    names = {rank: [index.keys[it][1:3] for it in flow.tensors[rows[rank]]] for rank, flow in flows.items()}
    for rank, flow in flows.items():
        for name, size in zip(names[rank], flow.sizes[rows[rank]], strict=True):
            least[name] = min(size, least.get(name, math.inf))
    for rank, flow in flows.items():
        among = _over(flow.sizes[rows[rank]], np.array([least[name] for name in names[rank]]))
        own = ratios[rank][rows[rank]]
        ratios[rank][rows[rank]] = np.where(np.isnan(own), among, own)


def _bar(ratios: Iterable[Floats], nonfinite: bool) -> float:
    largest = max((float(np.nanmax(each, initial=0)) for each in ratios), default=0)
    return math.inf if nonfinite else max(OUTLYING, math.sqrt(largest))


def _first(flow: Flow, abnormal: Mask, index: TensorIndex) -> tuple[int, int, int, int]:
    """Orders the ranks by their first abnormal tensors, and ends with that tensor's row."""
    rows = np.flatnonzero(abnormal)
    # Sizes are pooled over micro-batches, so the one that matters is that of the first abnormal tensor.
    is_nonfinite = np.isinf(flow.sizes[rows]).all()
    row = int(rows[flow.micro_batches[rows].argmin() if is_nonfinite else 0])
    stage = index.keys[flow.tensors[row]].stage
    place = int((flow.kinds[:row] == flow.kinds[row]).sum())
    number = int(flow.micro_batches[row]) * bool(is_nonfinite)
    return number, stage if flow.kinds[row] == FORWARD else -stage, place, row


def _layer_before(
    origin: Origin, flow: Flow, merged: MergedStep, healthy: Sequence[MergedStep], nonfinite: bool
) -> int | None:
    """A gradient leaves the layer that backward passed before. It began there if its weights show it too."""
    assert merged.tensors is not None
    index = merged.tensors.index
    if (index.cycle_of[flow.tensors] > 0).any():
        # In a loop, it reaches every layer's weights.
        return None
    before = usual(map(_gradient_sizes, healthy), len(index.keys))
    tensors = _merged_gradients(merged).tensors
    ratios = _over(_gradient_sizes(merged)[tensors], before[tensors])
    # The reduction has divided one rank's share among all of them.
    bar = math.inf if nonfinite else max(OUTLYING, math.sqrt(origin.ratio / len(merged.ranks)))
    layers = list(dict.fromkeys(index.layer_of[tensors].tolist()))
    shows_it = set(index.layer_of[tensors[ratios >= bar]].tolist())
    own = int(index.layer_of[origin.tensor])
    at = start = layers.index(own) if own in layers else 0
    while at and layers[at - 1] in shows_it:
        at -= 1
    return layers[at] if at < start else None


def _merged_gradients(merged: MergedStep) -> Flow:
    """Tensors are numbered as first read, which for gradients is from the last layer to the first."""
    assert merged.tensors is not None
    gradients = merged.tensors.of_signal("grad")
    count, stages = len(gradients.ids), [gradients.index.keys[it].stage for it in gradients.ids.tolist()]
    order = np.argsort(-np.array(stages), kind="stable")
    return Flow(
        gradients.ids[order], np.full(count, GRADIENT), sizes_of(gradients.records[order]), np.full(count, -1)
    )


def _gradient_sizes(merged: MergedStep) -> Floats:
    assert merged.tensors is not None
    sizes = np.full(len(merged.tensors.index.keys), np.nan)
    sizes[merged.tensors.ids] = sizes_of(merged.tensors.records)
    return sizes
