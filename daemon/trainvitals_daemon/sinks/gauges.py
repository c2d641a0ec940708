"""The gauges that have a series per layer, tensor or rank, each ordered from its worst."""

import heapq
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from trainvitals.protocol import summary
from trainvitals.protocol.catalogue import METRICS
from trainvitals.protocol.frames import OWN_PHASES, Phases
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.merge.tensors import Tensors
from trainvitals_daemon.sinks.budget import Ranking, Sample

# Of one metric of one run, unless the setting max_series is raised.
MAX_SERIES = 256
_SERIES_PER_RANK = 4

_Series: TypeAlias = dict[tuple[str, ...], float]
_BADNESS: dict[str, Callable[[float], float]] = {
    "largest": float,
    "smallest": operator.neg,
    "uneven": lambda value: abs(value - 1),
}


def details(latest: MergedStep, periodic: MergedStep, most: int) -> Iterator[Ranking]:
    """`periodic` is the latest step that took the periodic signals."""
    yield from _of_ranks(latest, periodic, most // _SERIES_PER_RANK)
    for metric, series in _all_series(latest, periodic):
        badness = _BADNESS[METRICS[metric].worst]
        ranked = [(math.inf if math.isnan(value) else badness(value), key) for key, value in series.items()]
        worst = [(metric, labels, series[labels]) for _, labels in heapq.nlargest(most, ranked)]
        yield Ranking(metric, worst, len(series))


def _of_ranks(latest: MergedStep, periodic: MergedStep, most: int) -> Iterator[Ranking]:
    """Of the ranks that work longest, and of those that use the most memory."""
    timed = [
        (sum(rank.phases[:OWN_PHASES]), rank.number, rank.phases) for rank in latest.ranks if rank.phases
    ]
    slowest: list[Sample] = [
        ("rank_phase_seconds", (str(rank), phase), seconds)
        for _, rank, phases in heapq.nlargest(most, timed)
        for phase, seconds in zip(Phases._fields, phases, strict=True)
    ]
    yield Ranking("rank_phase_seconds", slowest, len(timed) * len(Phases._fields), len(Phases._fields))
    peaks = [(rank.peak_memory, rank.number) for rank in periodic.ranks if rank.peak_memory]
    fullest: list[Sample] = [
        ("rank_peak_memory_bytes", (str(rank),), peak) for peak, rank in heapq.nlargest(most, peaks)
    ]
    yield Ranking("rank_peak_memory_bytes", fullest, len(peaks))


def _all_series(latest: MergedStep, periodic: MergedStep) -> Iterator[tuple[str, _Series]]:
    if latest.tensors is not None:
        # A rank that is missing may hold parameters, such as experts, that no other has named.
        if not latest.row["missing_ranks"] or all(rank.place.uniform for rank in latest.ranks):
            yield "layer_grad_norm", _layer_norms(latest.tensors.of_signal("grad"))
        yield "layer_activation_rms", _pooled(latest.tensors.of_signal("activation"), "rms", blocks_only=True)
    if periodic.tensors is not None:
        yield "residual_token_norm", _pooled(periodic.tensors.of_signal("residual"), "token_norm")
    for name, metric in METRICS.items():
        if metric.source is not None:
            table, column = metric.source
            series = (_column(step.table(table), column, metric.labels[1:]) for step in (latest, periodic))
            yield name, next(filter(None, series), {})
    yield "expert_load", _expert_loads(latest.table("experts"))
    yield "scalar_value", _scalar_values(periodic.table("scalars"))
    yield "bin_share", _bin_shares(periodic.table("histograms"))
    sizes: Counter[tuple[str, ...]] = Counter()
    for row in periodic.table("collectives"):
        sizes[row["call_site"], row["operation"]] += row["bytes"] or 0
    yield "collective_bytes", dict(sizes)


def _column(rows: list[Row], column: str, labels: tuple[str, ...]) -> _Series:
    return {
        tuple("" if row[label] is None else str(row[label]) for label in labels): row[column]
        for row in rows
        if row[column] is not None
    }


def _layer_norms(gradients: Tensors) -> _Series:
    index = gradients.index
    layers = index.layer_of[gradients.ids]
    squares = summary.sum_of_squares(gradients.records)
    totals = np.bincount(layers, np.where(gradients.records[:, summary.NONFINITE] > 0, np.nan, squares))
    whole = np.setdiff1d(layers, layers[~gradients.known])
    return {(index.shown(*index.layers[layer]),): float(np.sqrt(totals[layer])) for layer in whole}


def _pooled(tensors: Tensors, column: str, blocks_only: bool = False) -> _Series:
    tensors = tensors.where(tensors.known)
    figures = summary.statistics(tensors.records)
    keys = map(tensors.index.keys.__getitem__, tensors.ids)
    return {
        (tensors.index.shown(key.stage, key.name),): math.nan if nonfinite else value
        for key, value, nonfinite in zip(keys, figures[column].tolist(), figures["nonfinite"], strict=True)
        if key.cycle < 0
        and (key.name == key.layer or not blocks_only)
        and (nonfinite or not math.isnan(value))
    }


def _expert_loads(rows: list[Row]) -> _Series:
    series: _Series = {}
    for row in rows:
        if row["cycle"] is None and (total := sum(row["counts"] or ())):
            mean = total / len(row["counts"])
            series |= {(row["name"], str(expert)): count / mean for expert, count in enumerate(row["counts"])}
    return series


def _scalar_values(rows: list[Row]) -> _Series:
    return {
        (row["name"], str(element)): value
        for row in rows
        for element, value in enumerate(row["transformed"] or row["values"] or ())
    }


def _bin_shares(rows: list[Row]) -> _Series:
    by_signal = defaultdict(list)
    for row in (row for row in rows if row["cycle"] is None):
        by_signal[row["signal"]].append(row)
    series: _Series = {}
    for signal, members in by_signal.items():
        if any(row["counts"] is None for row in members):
            continue
        counts = np.array([[row["below"], *row["counts"], row["above"]] for row in members], float)
        totals = (counts / np.array([[row["sampled_fraction"]] for row in members], float)).sum(0)
        edges = np.linspace(members[0]["low"], members[0]["high"], len(totals) - 1)
        uppers = [*(f"{edge:.6g}" for edge in edges.round(15) + 0), "+Inf"]
        if totals.sum() > 0:
            series |= {
                (signal, upper): share for upper, share in zip(uppers, totals / totals.sum(), strict=True)
            }
    return series
