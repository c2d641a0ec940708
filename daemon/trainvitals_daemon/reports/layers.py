"""Per-layer figures: a line for each layer, and a map of how far each is from its usual level."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from trainvitals.protocol.summary import Floats
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.reports.drawing import draw_line, finish_axes, use_log_scale

_MAX_LABELS = 24
_MAX_COLUMNS = 600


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


class Grid(NamedTuple):
    steps: Floats
    layers: list[str]
    # A row per layer.
    values: Floats
    partial: bool


def layer_grid(run: Run, view: View) -> Grid | None:
    """From whole tensors if there are any, else from what this archive's ranks held."""
    for table in ("tensors", "partial_tensors"):
        chunks = [_per_layer(chunk, view) for chunk in run.chunks(table, (view.signal,))]
        rows = pl.concat(chunks).drop_nulls("value") if chunks else None
        if rows is not None and len(rows):
            layers = _in_depth_order(rows["layer"].unique(maintain_order=True).to_list(), view)
            steps, columns = np.unique(rows["step"].to_numpy(), return_inverse=True)
            values = np.full((len(layers), len(steps)), np.nan)
            values[rows["layer"].cast(pl.Enum(layers)).to_physical().to_numpy(), columns] = rows[
                "value"
            ].to_numpy()
            return Grid(steps.astype(float), layers, values, table != "tensors")
    return None


def layer_figure(title: str, view: View, grid: Grid, incidents: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(12, 8), layout="constrained")
    figure.suptitle(title + (" (some ranks only)" if grid.partial else ""), fontweight="bold")
    lines, heat = figure.subplots(2, 1, sharex=True)
    labelled = np.unique(np.linspace(0, len(grid.layers) - 1, _MAX_LABELS).round().astype(int))
    colours = colormaps["turbo"](np.linspace(0.05, 0.95, len(grid.layers)))
    for row, values in enumerate(grid.values):
        draw_line(lines, grid.steps, values, color=colours[row])
    use_log_scale(lines, grid.values)
    lines.legend(
        [lines.lines[row] for row in labelled],
        [grid.layers[row] for row in labelled],
        loc="upper left",
        bbox_to_anchor=(1, 1),
        fontsize=7,
    )
    lines.grid()
    lines.tick_params(labelbottom=True)
    finish_axes(lines, f"{view.title} by layer", incidents)

    starts = np.unique(np.linspace(0, len(grid.steps) - 1, _MAX_COLUMNS).astype(int))
    usual = np.ma.median(np.ma.masked_invalid(grid.values), axis=1, keepdims=True)
    ratios = np.ma.masked_less_equal(
        np.ma.masked_invalid(np.fmax.reduceat(grid.values, starts, axis=1)) / usual, 0
    )
    reach = float(np.clip(np.exp(np.ma.abs(np.ma.log(ratios)).filled(0).max()), 2, 100))
    centres = grid.steps[starts]
    edges = np.concatenate([[centres[0] - 0.5], (centres[1:] + centres[:-1]) / 2, [grid.steps[-1] + 0.5]])
    rows = np.arange(len(grid.layers) + 1) - 0.5
    mesh = heat.pcolormesh(edges, rows, ratios, norm=LogNorm(1 / reach, reach), cmap="RdBu_r")
    heat.set_facecolor("0.6")
    heat.set_yticks(labelled, [grid.layers[row] for row in labelled], fontsize=7)
    heat.invert_yaxis()
    bar = figure.colorbar(
        mesh, cax=heat.inset_axes((1.01, 0, 0.015, 1)), ticks=[1 / reach, 1, reach], format="{x:.2g}x"
    )
    bar.minorticks_off()
    finish_axes(heat, "Against each layer's median", incidents)
    return figure


def _per_layer(rows: pl.DataFrame, view: View) -> pl.DataFrame:
    rows = rows.with_columns(pl.col("layer").fill_null(pl.col("name"))).filter(pl.col("cycle").is_null())
    if view.signal.startswith("activation"):
        rows = rows.filter(pl.col("name") == pl.col("layer"))
    squares = (pl.col("norm") ** 2).sum() / (pl.col("count").sum() if view.per_element else 1)
    whole_and_finite = (pl.col("nonfinite") == 0).fill_null(False).all()
    return rows.group_by("step", "layer", maintain_order=True).agg(
        value=pl.when(whole_and_finite).then(squares.sqrt())
    )


def _in_depth_order(layers: list[str], view: View) -> list[str]:
    """Rows come in the order computed, which is backwards for gradients. Numbered layers go by number."""
    ordered = layers[::-1] if "grad" in view.signal else layers
    patterns = list(dict.fromkeys(re.sub(r"\d+", "", name) for name in ordered))
    return sorted(
        ordered,
        key=lambda name: (
            patterns.index(re.sub(r"\d+", "", name)),
            [int(digits) for digits in re.findall(r"\d+", name)],
        ),
    )
