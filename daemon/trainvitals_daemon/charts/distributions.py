"""Tokens over experts, and elements over the bins of a histogram."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from trainvitals_daemon.archive.columns import BLOCK_IN_NAME, best_known
from trainvitals_daemon.archive.runs import folder_name
from trainvitals_daemon.charts.grids import Thinner, natural_order, summed
from trainvitals_daemon.charts.model import Heat, Line, Lines, Sheet, broken, coloured
from trainvitals_daemon.charts.signals import call_name, paged, single_calls
from trainvitals_daemon.charts.survey import Survey

_POINTS = 100
_MOST_EXPERT_LINES = 8
_PANELS_ON_A_SHEET = 12
# Fewer make no distribution. The figure of scalars has them.
_FEWEST_ELEMENTS = 16


def experts(survey: Survey) -> Iterator[Sheet]:
    figures = ["load_entropy", "max_over_mean"]
    balance = Thinner(survey.axis, ["name", "cycle"], figures)

    def chunks() -> Iterator[pl.DataFrame]:
        for chunk in survey.run.chunks("experts", columns=["name", "cycle", "counts", *figures, "partial"]):
            balance.add(rows := best_known(chunk))
            yield rows

    loads = {
        key[:2]: it
        for key, it in summed(chunks(), survey.axis.edges(_POINTS), ["name", "cycle"], "counts").items()
    }
    grid = single_calls(balance.grid().where(lambda key: (key["name"], key["cycle"]) in loads))
    if not grid:
        return
    names, routers = list(map(call_name, grid.keys)), [loads[key["name"], key["cycle"]] for key in grid.keys]
    late = np.full((len(routers), max(len(counts) for _, counts in routers)), np.nan)
    panels: list[Lines | Heat] = []
    for row, (steps, counts) in enumerate(routers):
        lately = counts[:, -max(len(steps) // 10, 1) :].sum(1)
        late[row, : len(counts)] = lately / lately.mean()
        if len(counts) <= _MOST_EXPERT_LINES:
            lines = (Line(f"expert {at}", *broken(steps, it)) for at, it in enumerate(counts / counts.sum(0)))
            panels.append(Lines(names[row], coloured(lines), "zero"))
        else:
            panels.append(
                Heat(names[row], steps, np.arange(len(counts), dtype=float), counts / counts.sum(0), "linear")
            )
    overview: list[Lines | Heat] = [
        Heat(
            "Load over a fair share, in the last tenth",
            np.arange(late.shape[1], dtype=float),
            names,
            late,
            "ratio",
            "expert",
        ),
        Heat("Entropy of the load: 1 is even", grid.steps, names, grid.values["load_entropy"], "linear"),
        Lines("Busiest expert over the mean", coloured(grid.lines("max_over_mean", call_name)), "linear"),
    ]
    yield Sheet("experts", "Expert balance", overview, 1, grid.notes())
    sheet = Sheet("expert-load", "Each expert's share of the tokens", panels, 2 if len(panels) <= 4 else 3)
    sheet.notes = ["partial: some ranks only"] * grid.partial
    yield from paged(sheet, _PANELS_ON_A_SHEET)


def histograms(survey: Survey) -> Iterator[Sheet]:
    """The tensors of a block are pooled, each by its number of elements."""
    figures = ["low", "high", "counts", "below", "above", "nonfinite", "sampled_fraction"]
    partial = False

    def chunks() -> Iterator[pl.DataFrame]:
        nonlocal partial
        for chunk in survey.run.chunks(
            "histograms", columns=["signal", "name", "cycle", *figures, "partial"]
        ):
            rows = best_known(chunk).filter(pl.col("cycle").is_null()).drop_nulls(figures)
            partial |= rows["partial"].any()
            outside = pl.sum_horizontal("below", "above", "nonfinite").cast(pl.Float64)
            name = pl.col("name")
            rows = rows.with_columns(
                counts=pl.concat_list(outside, "counts") / pl.col("sampled_fraction"),
                name=pl.coalesce(
                    name.str.extract(BLOCK_IN_NAME), name.str.replace(r"\.(?:weight|bias)$", "")
                ),
            )
            elements = pl.col("counts").list.sum().sum().over("attempt", "step", "signal", "name")
            yield from (rows.with_columns(name=pl.lit("")), rows.filter(elements >= _FEWEST_ELEMENTS))

    found = summed(chunks(), survey.axis.edges(_POINTS), ["signal", "name", "low", "high"], "counts")
    panels: dict[str, list[Heat]] = {}
    for key in sorted(found, key=lambda key: natural_order(key[1])):
        (signal, name, low, high, _), (steps, counts) = key, found[key]
        edges, shares = np.linspace(low, high, len(counts)), counts[1:] / counts.sum(0)
        outside = counts[0].sum() / counts.sum()
        title = (name or "all together") + f" ({outside:.1%} outside)" * bool(outside >= 0.001)
        panels.setdefault(signal, []).append(Heat(title, steps, (edges[1:] + edges[:-1]) / 2, shares, "log"))
    notes = ["the share of the elements in each bin"] + ["partial: some ranks only"] * partial
    for signal, maps in panels.items():
        sheet = Sheet(f"histograms-{folder_name(signal)}", f"Histograms of {signal}", maps, 3, notes)
        yield from paged(sheet, _PANELS_ON_A_SHEET)
