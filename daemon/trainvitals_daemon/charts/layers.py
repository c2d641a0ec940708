"""Gradients, activations and weights by layer: a line for each, and maps of layer against step."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainvitals.protocol.summary import Floats
from trainvitals_daemon.charts.grids import Grid, natural_order
from trainvitals_daemon.charts.model import Heat, Line, Lines, Sheet, coloured
from trainvitals_daemon.charts.survey import Survey


class View(NamedTuple):
    signal: str
    title: str
    per_element: bool


VIEWS = {
    "gradients": View("grad", "Gradient norm", per_element=False),
    "activations": View("activation", "Output RMS", per_element=True),
    "activation-gradients": View("activation_grad", "RMS of the gradient at the output", per_element=True),
    "weights": View("param", "Weight RMS", per_element=True),
}


def by_layer(survey: Survey) -> Iterator[Sheet]:
    for name, view in VIEWS.items():
        grid = survey.layers(view.signal, view.per_element)
        if not np.isfinite(grid.values["value"]).any():
            continue
        grid = _in_depth_order(grid, backwards="grad" in view.signal)
        layers, values = grid.distinct("layer"), grid.values["value"]
        lines = grid.lines("value", lambda key: key["layer"])
        for line in lines:
            line.source = view.signal, line.label
        _colour_by_depth(lines)
        ratios = _against_median(grid.steps, values)
        panels: list[Lines | Heat] = [
            Lines(f"{view.title} by layer", lines),
            Heat("Against each layer's median", grid.steps, layers, ratios, "ratio", signal=view.signal),
        ]
        yield Sheet(name, name.replace("-", " ").capitalize(), panels, 1, grid.notes())
        if view.signal == "grad":
            heat = Heat(view.title, grid.steps, layers, values, "log", signal=view.signal)
            yield Sheet("gradient-map", "Gradient map", [heat], 1, grid.notes())


def _colour_by_depth(lines: list[Line]) -> None:
    """An embedding, a last norm or a head would be lost among the blocks next to it."""
    blocks = coloured((line for line in lines if re.search(r"\d", line.label)), is_ordered=True)
    for line in coloured(line for line in lines if not re.search(r"\d", line.label)):
        line.style = "dashed" if blocks else "solid"


def _against_median(steps: Floats, values: Floats) -> Floats:
    """Points lie closer around an incident, so each counts for the steps that it stands for."""
    spans = np.abs(np.gradient(steps)).clip(1) if len(steps) > 1 else np.ones(1)
    order = np.argsort(values, axis=1)
    rising = np.take_along_axis(values, order, axis=1)
    reached = np.cumsum(spans[order] * np.isfinite(rising), axis=1)
    middles = (2 * reached >= reached[:, -1:]).argmax(axis=1, keepdims=True)
    ratios = values / np.take_along_axis(rising, middles, axis=1)
    return np.where(np.isfinite(ratios), ratios, np.nan)


def _in_depth_order(grid: Grid, backwards: bool) -> Grid:
    """Rows come in the order computed, which is backwards for gradients. Numbered layers go by number."""
    layers = grid.distinct("layer")[:: -1 if backwards else 1]
    patterns = list(dict.fromkeys(re.sub(r"\d+", "", name) for name in layers))
    return grid.ordered(
        lambda key: (patterns.index(re.sub(r"\d+", "", key["layer"])), natural_order(key["layer"]))
    )
