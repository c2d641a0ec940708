"""The gauges that have a series per layer or tensor. Each keeps only its worst ones."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from trainvitals.protocol import summary
from trainvitals.protocol.catalogue import METRICS
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.merge.tensors import Tensors

MAX_SERIES = 256

Sample: TypeAlias = tuple[str, tuple[str, ...], float]
_Series: TypeAlias = dict[tuple[str, ...], float]


def detailed_samples(latest: MergedStep, periodic: MergedStep) -> Iterator[Sample]:
    """`periodic` is the latest step that took the periodic signals."""
    for metric, series in _all_series(latest, periodic):
        sign = -1 if METRICS[metric].worst == "smallest" else 1
        ranked = [
            (math.inf if math.isnan(value) else sign * value, labels) for labels, value in series.items()
        ]
        yield from ((metric, labels, series[labels]) for _, labels in heapq.nlargest(MAX_SERIES, ranked))


def _all_series(latest: MergedStep, periodic: MergedStep) -> Iterator[tuple[str, _Series]]:
    if latest.tensors is not None:
        yield "layer_grad_norm", _layer_norms(latest.tensors.of_signal("grad"))
        yield "layer_activation_rms", _pooled(latest.tensors.of_signal("activation"), "rms", blocks_only=True)
    if periodic.tensors is not None:
        yield "residual_token_norm", _pooled(periodic.tensors.of_signal("residual"), "token_norm")
    for name, metric in METRICS.items():
        if metric.source is not None:
            table, column = metric.source
            series = (_column(step.table(table), column, metric.labels[1:]) for step in (latest, periodic))
            yield name, next(filter(None, series), {})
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
