"""Gradients, activations and weights by layer: a line for each, and maps of layer against step."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainvitals.protocol.summary import Floats
from trainvitals_daemon.charts.grids import Grid, natural_order
from trainvitals_daemon.charts.model import Heat, Lines, Sheet, coloured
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
        lines = coloured(grid.lines("value", lambda key: key["layer"]), is_ordered=True)
        for line in lines:
            line.source = view.signal, line.label
        ratios = _against_median(values)
        panels: list[Lines | Heat] = [
            Lines(f"{view.title} by layer", lines),
            Heat("Against each layer's median", grid.steps, layers, ratios, "ratio", signal=view.signal),
        ]
        yield Sheet(name, name.replace("-", " ").capitalize(), panels, 1, grid.notes())
        if view.signal == "grad":
            heat = Heat(view.title, grid.steps, layers, values, "log", signal=view.signal)
            yield Sheet("gradient-map", "Gradient map", [heat], 1, grid.notes())


def _against_median(values: Floats) -> Floats:
    known = np.ma.masked_invalid(values)
    return np.ma.filled(known / np.ma.median(known, axis=1, keepdims=True), np.nan)


def _in_depth_order(grid: Grid, backwards: bool) -> Grid:
    """Rows come in the order computed, which is backwards for gradients. Numbered layers go by number."""
    layers = grid.distinct("layer")[:: -1 if backwards else 1]
    patterns = list(dict.fromkeys(re.sub(r"\d+", "", name) for name in layers))
    return grid.ordered(
        lambda key: (patterns.index(re.sub(r"\d+", "", key["layer"])), natural_order(key["layer"]))
    )
