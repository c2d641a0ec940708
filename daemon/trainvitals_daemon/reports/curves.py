"""The training curves: loss, learning rate, gradient norm and throughput."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.reports.drawing import draw_line, finish_axes, use_log_scale

_GAP_STRIDES = 10


def training_curves(title: str, rows: Sequence[Row], incidents: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(12, 7), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    loss, rate, norm, speed = figure.subplots(2, 2, sharex=True).flat
    throughput = ("tokens_per_second", "Tokens per second")
    if all(row["tokens_per_second"] is None for row in rows):
        throughput = ("step_seconds", "Seconds per step")

    _series(loss, rows, {"loss": "training", "partial_loss": "training, some ranks only"})
    validation = _column(rows, "val_loss")
    if np.isfinite(validation).any():
        loss.plot(_column(rows, "step"), validation, "o", color="C2", markersize=4, label="validation")
    _series(rate, rows, {"lr": None})
    norms = {"grad_norm": "before clipping", "partial_grad_norm": "some shards only"}
    if any(row["grad_norm"] is None for row in rows):
        norms["reported_grad_norm"] = "as the clipper reported"
    _series(norm, rows, norms, logarithmic=True)
    threshold = _column(rows, "clip_threshold")
    if np.isfinite(threshold).any():
        draw_line(
            norm, _column(rows, "step"), threshold, color="grey", linestyle="--", label="clip threshold"
        )
    _series(speed, rows, {throughput[0]: None})
    speed.set_ylim(bottom=0)

    for axes, name, column in (
        (loss, "Loss", "loss"),
        (rate, "Learning rate", "lr"),
        (norm, "Gradient norm", "grad_norm"),
        (speed, throughput[1], throughput[0]),
    ):
        if not axes.lines:
            why = "not recorded" if all(row[column] is None for row in rows) else "no finite values"
            axes.text(0.5, 0.5, why, transform=axes.transAxes, ha="center", color="grey")
            axes.set_yticks([])
        finish_axes(axes, name, incidents, labelled=axes is norm)
        axes.grid()
        axes.tick_params(labelbottom=True)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    return figure


def _series(
    axes: Axes, rows: Sequence[Row], labels: Mapping[str, str | None], logarithmic: bool = False
) -> None:
    # A log may give each value on steps of its own, and the rows in between are no gaps in its line.
    rows = [
        row for row in rows if row.get("missing_ranks") or any(row.get(name) is not None for name in labels)
    ]
    steps = _column(rows, "step")
    breaks = _breaks(steps)
    columns = {name: _column(rows, name) for name in labels}
    for name, values in columns.items():
        if np.isfinite(values).any():
            draw_line(
                axes,
                np.insert(steps, breaks, np.nan),
                np.insert(values, breaks, np.nan),
                label=labels[name],
            )
    values = np.concatenate(list(columns.values()))
    finite = values[np.isfinite(values)]
    # One spike would otherwise flatten the rest of a loss curve.
    if len(finite) and (logarithmic or finite.max() > 20 * np.median(finite) > 0):
        use_log_scale(axes, values)


def _breaks(steps: Floats) -> list[int]:
    """A line must not run back from one attempt's end to the next one's start, or bridge a long silence."""
    strides = np.diff(steps)
    longest = _GAP_STRIDES * np.median(np.abs(strides)) if len(strides) else 0
    return [int(index) + 1 for index in np.flatnonzero((strides <= 0) | (strides > longest))]


def _column(rows: Sequence[Row], name: str) -> Floats:
    values = (row.get(name) for row in rows)
    return np.array([value if isinstance(value, int | float) else np.nan for value in values], dtype=float)
