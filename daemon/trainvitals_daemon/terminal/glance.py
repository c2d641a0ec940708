"""The present state of a run, from only the end of its tables."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from trainvitals.protocol.frames import OWN_PHASES, Phases
from trainvitals_daemon.analysis.series import LOSS_COLUMNS, best_series, read_curves, series
from trainvitals_daemon.analysis.wording import SOURCES, figure
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.charts.layers import VIEWS
from trainvitals_daemon.charts.survey import LAYER_COLUMNS, per_layer, tensor_rows
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.step import NORM_COLUMNS

_BARS = "▁▂▃▄▅▆▇█"
_TREND_STEPS, _TREND_BARS = 200, 20
_USUAL_READINGS, _FEWEST_READINGS = 20, 3


class Layer(NamedTuple):
    name: str
    what: str
    step: int
    # None if some element is not finite.
    value: float | None
    # Against the median of its readings before, if there are enough.
    ratio: float | None


@dataclass
class Glance:
    """Its figures are worded. One that is unknown is empty."""

    name: str
    attempt: int
    step: int
    loss: str
    trend: str
    grad_norm: str
    lr: str
    speed: str
    age: str
    incidents: list[Row]

    @property
    def open_incidents(self) -> list[Row]:
        return [incident for incident in self.incidents if incident["end_step"] is None]


def glance_at(run: Run) -> Glance:
    recent = run.recent()
    steps = read_curves(recent)
    attempt = steps["attempt"][-1]
    steps = steps.filter(attempt=attempt).tail(_TREND_STEPS)

    def latest(columns: dict[str, str]) -> str:
        # A log may give each value on steps of its own. In a run, an earlier step's is not this one's.
        last = steps[-1:]
        best = best_series(last, columns) or best_series(
            last if last["missing_ranks"].list.len().sum() else steps, columns
        )
        return figure(best[1].values[-1]) + SOURCES[best[0]] * (best[0] == "partial") if best else ""

    loss, times = best_series(steps, LOSS_COLUMNS), series(steps, "time").finite().values
    return Glance(
        name=run.name,
        attempt=attempt,
        step=steps["step"][-1],
        loss=latest(LOSS_COLUMNS),
        trend=_sparkline(loss[1].values) if loss else "",
        grad_norm=latest(NORM_COLUMNS),
        lr=latest({"merged": "lr"}),
        speed=latest({"merged": "tokens_per_second"}),
        age=_age(time.time() - times[-1]) if len(times) else "",
        incidents=[incident for incident in recent.rows("alerts") if incident["attempt"] == attempt],
    )


def latest_ranks(run: Run) -> list[Row]:
    """Each rank's last row, the one with the most work of its own first."""
    rows = run.recent().frame("ranks").unique("rank", keep="last")
    work = pl.sum_horizontal(f"{phase}_seconds" for phase in Phases._fields[:OWN_PHASES])
    return rows.sort(work, "rank", descending=[True, False]).to_dicts()


def worst_layers(run: Run) -> list[Layer]:
    """Those that are not finite, and then those furthest from their usual level, up or down."""
    found = []
    for view in (VIEWS["gradients"], VIEWS["activations"]):
        chunks = tensor_rows(run.recent(), view.signal, LAYER_COLUMNS)
        parts = [per_layer(chunk, view.signal, view.per_element) for chunk in chunks]
        if not parts:
            continue
        rows, value = pl.concat(parts), pl.col("value")
        before = value.slice(0, pl.len() - 1).tail(_USUAL_READINGS)
        layers = rows.group_by("layer", maintain_order=True).agg(
            pl.col("step", "value", "is_finite", "partial").last(),
            usual=pl.when(before.count() >= _FEWEST_READINGS).then(before.median()),
        )
        for name, step, last, is_finite, partial, usual in layers.filter(step=rows["step"].max()).iter_rows():
            if last is not None or not is_finite:
                ratio = last / usual if last is not None and usual else None
                found.append(Layer(name, view.title + SOURCES["partial"] * partial, step, last, ratio))
    return sorted(found, key=_badness, reverse=True)


def _badness(layer: Layer) -> tuple[bool, float]:
    ratio = 1.0 if layer.ratio is None else layer.ratio
    return layer.value is None, max(ratio, 1 / ratio) if ratio else np.inf


@np.errstate(all="ignore")
def _sparkline(values: np.ndarray) -> str:
    """Each bar is the highest of its steps, and a mark where one is not finite."""
    peaks = np.array([part.max() for part in np.array_split(values, min(len(values), _TREND_BARS))])
    finite = peaks[np.isfinite(peaks)]
    low, reach = (finite.min(), np.ptp(finite) or 1) if len(finite) else (0, 1)
    levels = (peaks - low) / reach * (len(_BARS) - 1)
    return "".join(_BARS[round(level)] if np.isfinite(level) else "!" for level in levels)


def _age(seconds: float) -> str:
    units = ((86400, "d"), (3600, "h"), (60, "min"))
    size, unit = next((it for it in units if seconds >= 2 * it[0]), (1, "s"))
    return f"{max(seconds, 0) / size:.0f} {unit} ago"
