"""What all figures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.scalars import Row

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names are the user's text
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 11,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "font.size": 9,
}
MAX_POINTS = 2000
_COLOURS = {"warning": "#e69f00", "critical": "#d62728"}
_MAX_LABELLED_INCIDENTS = 8


def thinned(steps: Floats, values: Floats) -> tuple[Floats, Floats]:
    """At most MAX_POINTS of a long series: each stretch's lowest and highest, so that peaks survive."""
    if len(values) <= MAX_POINTS:
        return steps, values
    kept = set()
    for stretch in np.array_split(np.arange(len(values)), MAX_POINTS // 2):
        finite = stretch[np.isfinite(values[stretch])]
        kept |= (
            {finite[values[finite].argmin()], finite[values[finite].argmax()]}
            if len(finite)
            else {stretch[0]}
        )
        # A step of NaN marks a restart, where the line must break.
        kept.update(stretch[np.isnan(steps[stretch])])
    return steps[sorted(kept)], values[sorted(kept)]


def draw_line(axes: Axes, steps: Floats, values: Floats, **style: Any) -> None:
    """Gaps stay gaps, and a point between two of them gets a dot."""
    steps, values = thinned(steps, np.where(np.isfinite(values), values, np.nan))
    present = np.pad(np.isfinite(values), 1)
    lonely = present[1:-1] & ~present[:-2] & ~present[2:]
    axes.plot(steps, values, **{"linewidth": 1.1, "marker": ".", "markevery": lonely.tolist(), **style})


def use_log_scale(axes: Axes, values: Floats) -> None:
    """Only where the values span enough to need it."""
    positive = values[np.isfinite(values) & (values > 0)]
    if len(positive) and positive.max() > 10 * positive.min():
        axes.set_yscale("log", nonpositive="mask")
        # Whole decades alone can leave a narrow range with a single label.
        if positive.max() < 1000 * positive.min():
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")


def finish_axes(axes: Axes, title: str, incidents: Sequence[Row], labelled: bool = False) -> None:
    axes.set(title=title, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for number, incident in enumerate(incidents):
        shown = labelled and number < _MAX_LABELLED_INCIDENTS
        label = f"{incident['kind']} at {incident['step']}: {incident['name'] or incident['severity']}"
        colour = _COLOURS[incident["severity"]]
        axes.axvline(
            incident["step"], color=colour, linestyle=":", linewidth=1, label=label if shown else None
        )
