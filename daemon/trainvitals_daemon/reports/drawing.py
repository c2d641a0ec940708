"""Draws a sheet with Matplotlib."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from trainvitals.protocol.summary import Floats
from trainvitals_daemon.charts.model import (
    GREY,
    HEAT_COLOURS,
    SEVERITY_COLOURS,
    Heat,
    Line,
    Lines,
    Sheet,
    thinned,
)
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.text import printable

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names are the user's text
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 9.5,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "font.size": 8.5,
}
_STYLES: dict[str, dict[str, Any]] = {
    "solid": {"linewidth": 1.2},
    "faint": {"linewidth": 0.9, "alpha": 0.35},
    "dashed": {"linewidth": 1.2, "linestyle": "--"},
    "points": {"linestyle": "", "marker": "o", "markersize": 4, "markevery": None},
}
_MOST_POINTS = 2000
_MOST_INSIDE, _MOST_NAMED_INCIDENTS = 4, 4
_LONGEST_LABEL = 48
# Matplotlib's ticks overflow near the end of the floats.
_LARGEST = 1e150


def draw_sheet(sheet: Sheet, run: str, incidents: Sequence[Row]) -> Figure:
    rows = math.ceil(len(sheet.panels) / sheet.columns)
    height = {1: 3.8, 2: 3.2, 3: 2.9}.get(sheet.columns, 2.1) if rows > 1 else 4.4
    figure = Figure(figsize=(12 if sheet.columns < 3 else 15, rows * height + 0.7), layout="constrained")
    notes = f"\n{'; '.join(sheet.notes)}" if sheet.notes else ""
    figure.suptitle(f"{_label(run)}  ·  {printable(sheet.title)}{notes}", x=0.008, ha="left", fontsize=11)
    first: Axes | None = None
    for at, panel in enumerate(sheet.panels):
        if not panel.title:
            continue
        by_step = panel.x_label == "step"
        axes = figure.add_subplot(rows, sheet.columns, at + 1, sharex=first if by_step else None)
        if isinstance(panel, Heat):
            _draw_heat(axes, panel, incidents)
        else:
            _draw_lines(axes, panel)
            _add_legend(axes, sheet, at)
        is_lowest = at + sheet.columns >= len(sheet.panels)
        axes.set(title=_label(panel.title), xlabel=panel.x_label if is_lowest or not by_step else "")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        if by_step:
            first = first or axes
            if isinstance(panel, Lines) and not panel.lines:
                axes.update_datalim([(incident["step"], 0) for incident in incidents], updatey=False)
                axes.autoscale(axis="x")
            _mark_incidents(axes, incidents, isinstance(panel, Heat))
    left, right = first.get_xlim() if first else (0, -1)
    _name_incidents(figure, [incident for incident in incidents if left <= incident["step"] <= right])
    return figure


def _draw_lines(axes: Axes, panel: Lines) -> None:
    for line in panel.lines:
        values = np.where(np.abs(line.y) < _LARGEST, line.y, np.nan)
        steps, values = thinned(line.x, values, _MOST_POINTS)
        # A point between two gaps gets a dot.
        present = np.pad(np.isfinite(values), 1)
        lonely = present[1:-1] & ~present[:-2] & ~present[2:]
        style = {"marker": "." if lonely.any() else "", "markevery": lonely.tolist()} | _STYLES[line.style]
        axes.plot(steps, values, color=line.colour, **style)
        # A line that turned NaN must not look as if the run ended there.
        axes.update_datalim([(np.nanmin(line.x), 0), (np.nanmax(line.x), 0)], updatey=False)
    axes.grid()
    if not panel.lines:
        axes.text(0.5, 0.5, panel.absence, transform=axes.transAxes, ha="center", color=GREY)
        axes.set_yticks([])
    elif panel.is_logarithmic():
        axes.set_yscale("log", nonpositive="mask")
        low, high = axes.get_ylim()
        # Whole decades alone can leave a narrow range with a single label.
        if high < 1000 * low:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    else:
        if panel.scale == "zero" and 0 <= axes.dataLim.y0 <= axes.dataLim.y1:
            axes.set_ylim(0, 1.05 * axes.dataLim.y1 or 1)
        if 1e4 <= axes.dataLim.y1 < 1e12:
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        elif 0 < axes.dataLim.y1 < 1e-4:
            axes.yaxis.set_major_formatter("{x:g}")


def _add_legend(axes: Axes, sheet: Sheet, at: int) -> None:
    """A few lines are named inside the panel. More are named beside it, once for a row that shares them."""
    named = _named(sheet.panels[at])
    following = sheet.panels[at + 1 : at + 2] if (at + 1) % sheet.columns else []
    if not named or any(
        [it.label for it in _named(panel)] == [it.label for it in named] for panel in following
    ):
        return
    handles = [Line2D([], [], color=line.colour, **_STYLES[line.style]) for line in named]
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": 7}
    place: dict[str, Any] = beside if len(named) > _MOST_INSIDE else {}
    # Given afterwards, since Matplotlib drops a label that starts with an underscore.
    legend = axes.legend(handles, ["."] * len(named), **place)
    for text, line in zip(legend.get_texts(), named, strict=True):
        text.set_text(_label(line.label))


def _named(panel: Lines | Heat) -> list[Line]:
    return panel.legend() if isinstance(panel, Lines) else []


def _draw_heat(axes: Axes, panel: Heat, incidents: Sequence[Row]) -> None:
    low, high = np.clip(panel.limits(), -_LARGEST, _LARGEST)
    middles = np.arange(len(panel.rows), dtype=float) if isinstance(panel.rows, list) else panel.rows
    mesh = axes.pcolormesh(
        _edges(panel.x),
        _edges(middles),
        np.ma.masked_invalid(panel.values).clip(low, high),
        norm=(Normalize if panel.scale == "linear" else LogNorm)(low, high),
        cmap=LinearSegmentedColormap.from_list("", HEAT_COLOURS[panel.scale]),
        zorder=1,
    )
    axes.set_facecolor("0.8")
    if isinstance(panel.rows, list):
        labelled = panel.labelled_rows()
        axes.set_yticks(labelled, [_label(panel.rows[row]) for row in labelled], fontsize=7)
        axes.invert_yaxis()
    for step, row, colour in panel.origins(incidents):
        axes.add_artist(Line2D([step], [row], marker="o", markersize=13, fillstyle="none", color=colour))
    unit = "x" * (panel.scale == "ratio")
    bar = axes.figure.colorbar(
        mesh, cax=axes.inset_axes((1.015, 0, 0.02, 1)), ticks=panel.ticks(), format=f"{{x:.3g}}{unit}"
    )
    bar.minorticks_off()
    bar.outline.set_visible(False)


def _mark_incidents(axes: Axes, incidents: Sequence[Row], is_map: bool) -> None:
    """They do not stretch the axis: a signal may have been taken for a few steps only."""
    # Across a map, a line would cover the very cells that it points at.
    spans = ((0, 0.03), (0.97, 1)) if is_map else ((0, 1),)
    marks = LineCollection(
        [[(incident["step"], y) for y in span] for span in spans for incident in incidents],
        colors=[SEVERITY_COLOURS[incident["severity"]] for incident in incidents],
        linestyles="-" if is_map else ":",
        linewidths=2 if is_map else 1.1,
        zorder=1.5,
        transform=axes.get_xaxis_transform(),
    )
    axes.add_collection(marks, autolim=False)


def _name_incidents(figure: Figure, incidents: Sequence[Row]) -> None:
    shown = incidents[:_MOST_NAMED_INCIDENTS]
    handles = [Line2D([], [], color=SEVERITY_COLOURS[it["severity"]], linestyle=":") for it in shown]
    labels = [
        f"step {it['step']}: {_label(it['kind'])}" + (f" in {_label(it['name'])}" if it["name"] else "")
        for it in shown
    ]
    if len(incidents) > len(shown):
        labels[-1] += f", and {len(incidents) - len(shown)} more"
    if shown:
        figure.legend(handles, labels, loc="outside lower center", ncols=min(len(shown), 2))


def _edges(middles: Floats) -> Floats:
    if len(middles) == 1:
        return np.array([middles[0] - 0.5, middles[0] + 0.5])
    between = (middles[1:] + middles[:-1]) / 2
    return np.concatenate([[2 * middles[0] - between[0]], between, [2 * middles[-1] - between[-1]]])


def _label(text: str) -> str:
    text, half = printable(text), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL + 1 else f"{text[:half]}…{text[-half:]}"
