"""The training curves, the loss by position in the sequence, and whatever else the script logged."""

from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl

from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.analysis.series import series
from trainvitals_daemon.archive.columns import FLOATS
from trainvitals_daemon.charts.grids import Thinner, summed
from trainvitals_daemon.charts.model import GREY, PALETTE, Heat, Line, Lines, Sheet, Style, broken
from trainvitals_daemon.charts.survey import Survey

_FEWEST_TO_AVERAGE = 30
_MOST_LOGGED, _MOST_POSITION_ROWS = 24, 128


def training(survey: Survey) -> Iterator[Sheet]:
    steps = survey.steps
    loss = _lines(steps, {"loss": "training", "partial_loss": "training, partial"})
    if (known := steps["loss"].count()) >= _FEWEST_TO_AVERAGE:
        loss[0].style = "faint"
        loss.append(_moving_average(steps, window=min(max(known // 25, 5), 500)))
    validation = series(steps, "val_loss")
    loss.append(Line("validation", validation.steps.astype(float), validation.values, PALETTE[2], "points"))
    norms = {"grad_norm": "before clipping", "partial_grad_norm": "partial"}
    if steps["grad_norm"].has_nulls():
        norms["reported_grad_norm"] = "as the clipper reported"
    clip = _line(steps, "clip_threshold", "clip threshold", GREY, "dashed")
    speed, title = "tokens_per_second", "Tokens per second"
    if not steps[speed].count() and steps["step_seconds"].count():
        speed, title = "step_seconds", "Seconds per step"

    def absence(*columns: str) -> str:
        return "no finite values" if any(steps[name].count() for name in columns) else "not recorded"

    panels = [
        Lines("Loss", loss, "spiky", absence=absence("loss", "partial_loss")),
        Lines("Learning rate", _lines(steps, {"lr": ""}), "zero", absence=absence("lr")),
        Lines("Gradient norm", [*_lines(steps, norms), clip], absence=absence(*norms)),
        Lines(title, _lines(steps, {speed: ""}), "zero", absence=absence(speed)),
    ]
    yield Sheet("training", "Training", panels)


def position_loss(survey: Survey) -> Iterator[Sheet]:
    """Steps on which some position's loss is not finite are left out."""
    column = pl.col("position_loss")
    chunks = (
        # The 1 that is put first adds up to the number of steps.
        chunk.filter(column.list.eval(pl.element().is_finite()).list.all()).with_columns(
            position_loss=pl.concat_list(1.0, column)
        )
        for chunk in survey.run.chunks("steps", columns=["position_loss"])
        if chunk.schema.get("position_loss") == FLOATS
    )
    by_length = summed(chunks, survey.axis.edges(100), [], "position_loss")
    if not by_length:
        return
    steps, sums = max(by_length.values(), key=lambda found: found[1][0].sum())
    positions, tenth = np.arange(len(sums) - 1.0), max(len(steps) // 10, 1)
    stretches = {"early: first tenth of the steps": sums[:, :tenth], "late: last tenth": sums[:, -tenth:]}
    lines = [
        Line(label, positions, it[1:].sum(1) / it[0].sum(), colour)
        for (label, it), colour in zip(stretches.items(), PALETTE, strict=False)
    ]
    starts = np.arange(0, len(positions), -(-len(positions) // _MOST_POSITION_ROWS))
    widths = np.diff(starts, append=len(positions))
    means = np.add.reduceat(sums[1:], starts) / sums[0] / widths[:, None]
    panels: list[Lines | Heat] = [
        Lines(
            "Mean loss at each position", lines if len(steps) > 1 else lines[1:], "linear", x_label="position"
        ),
        Heat("Mean loss, by position and step", steps, starts + (widths - 1) / 2, means, "linear"),
    ]
    notes = [f"only the steps with {len(positions)} positions"] * (len(by_length) > 1)
    yield Sheet("loss-by-position", "Loss by position", panels, notes=notes)


def logged(survey: Survey) -> Iterator[Sheet]:
    def scalars(chunk: pl.DataFrame) -> pl.DataFrame:
        own = [name for name, kind in chunk.schema.items() if name not in TABLES["steps"] and kind != FLOATS]
        names = [name for name in own if name != "val_loss"][: _MOST_LOGGED + 1]
        parts = (
            chunk.select("attempt", "step").with_columns(name=pl.lit(name), value=chunk[name])
            for name in names
        )
        return pl.concat(parts).drop_nulls("value") if names else chunk.clear()

    grid = Thinner(survey.axis, ["name"], ["value"]).add_all(map(scalars, survey.run.chunks("steps")))
    panels = [
        Lines(key["name"], [line])
        for key, line in zip(grid.keys[:_MOST_LOGGED], grid.lines("value", lambda _: ""), strict=False)
    ]
    if panels:
        notes = grid.notes() + [f"the first {_MOST_LOGGED} only"] * (len(grid.keys) > _MOST_LOGGED)
        yield Sheet("logged", "Other logged values", panels, min(len(panels), 3), notes)


def _lines(steps: pl.DataFrame, labels: Mapping[str, str]) -> list[Line]:
    return [_line(steps, *pair, colour) for pair, colour in zip(labels.items(), PALETTE, strict=False)]


def _line(steps: pl.DataFrame, column: str, label: str, colour: str, style: Style = "solid") -> Line:
    # A log may give each value on steps of its own, and the rows in between are no gaps in its line.
    rows = steps.filter(pl.col(column).is_not_null() | (pl.col("missing_ranks").list.len() > 0))
    points = broken(rows["step"].to_numpy(), rows[column].to_numpy(), at_silences=True)
    return Line(label, *points, colour, style)


def _moving_average(steps: pl.DataFrame, window: int) -> Line:
    """Centred, so that it does not lag, and narrower towards the ends. It does not reach across a break."""
    line = _line(steps.filter(pl.col("loss").is_finite()), "loss", "", PALETTE[0])
    line.label = f"moving average of {window // 2 * 2 + 1}"
    for piece in np.split(np.arange(len(line.x)), np.flatnonzero(np.isnan(line.x))):
        piece = piece[~np.isnan(line.x[piece])]
        at = np.arange(len(piece))
        reach = np.minimum(np.minimum(at, at[::-1]), window // 2)
        values = line.y[piece]
        means = pl.Series(values).rolling_mean(window // 2 * 2 + 1, center=True).to_numpy().copy()
        for end in at[reach < window // 2]:
            means[end] = values[end - reach[end] : end + reach[end] + 1].mean()
        line.y[piece] = means
    return line
