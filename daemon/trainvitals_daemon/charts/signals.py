"""Learnable scalars, rank collapse, attention, and each rank's timing."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from trainvitals.protocol.frames import Phases
from trainvitals_daemon.archive.columns import best_known
from trainvitals_daemon.charts.grids import Grid, Thinner, natural_order
from trainvitals_daemon.charts.model import Heat, Lines, Sheet, coloured
from trainvitals_daemon.charts.survey import Survey, tensor_rows
from trainvitals_daemon.merge.scalars import Row

_COLLAPSE = {
    "effective_rank": "Effective rank",
    "top_singular_share": "Share of the top singular value",
    "mean_cosine": "Mean cosine",
}
_ATTENTION = {"max_logit": "Largest logit", "entropy": "Entropy, in nats"}
_PHASES = {f"{it}_seconds": f"{it.capitalize()}, seconds" for it in Phases._fields}
_MOST_RANK_LINES = 16
_SCALARS_ON_A_SHEET = 8


def call_name(key: Row) -> str:
    return str(key["name"]) + ("" if key["cycle"] is None else f", cycle {key['cycle']}")


def single_calls(grid: Grid) -> Grid:
    """Without the rows that pool the calls of a module that loops, and in order of depth."""
    looping = {key["name"] for key in grid.keys if key["cycle"] is not None}
    rows = grid.where(lambda key: key["cycle"] is not None or key["name"] not in looping)
    # The parts of a block stay in the order in which they ran.
    ran = {name: at for at, name in enumerate(rows.distinct("name"))}
    return rows.ordered(lambda key: (natural_order(key["name"])[:-1], ran[key["name"]], key["cycle"] or 0))


def scalars(survey: Survey) -> Iterator[Sheet]:
    """Those that differ only in their layer's number share a panel."""
    columns = ["name", "values", "transform", "transformed", "partial"]
    values = Thinner(survey.axis, ["name", "transform", "element"], ["value"]).add_all(
        best_known(chunk)
        .with_columns(value=pl.coalesce("transformed", "values"))
        .drop_nulls("value")
        .with_columns(element=pl.int_ranges(pl.col("value").list.len()))
        .explode("value", "element")
        for chunk in survey.run.chunks("scalars", columns=columns)
    )
    if not values:
        return
    names = values.distinct("name")
    rows = (
        chunk.filter(pl.col("name").is_in(names))
        for chunk in tensor_rows(survey.run, "grad", ["name", "norm"])
    )
    gradients = Thinner(survey.axis, ["name"], ["norm"]).add_all(rows)
    vectors = {key["name"] for key in values.keys if key["element"]}
    families: dict[str, set[str]] = {}
    for name in sorted(names, key=natural_order):
        families.setdefault(".".join("*" if it.isdigit() else it for it in name.split(".")), set()).add(name)

    def label(key: Row) -> str:
        return (
            f"{key['name']}[{key['element']}]" if key["name"] in vectors and "element" in key else key["name"]
        )

    def among(grid: Grid, members: set[str]) -> Grid:
        return grid.where(lambda key: key["name"] in members).ordered(lambda key: natural_order(label(key)))

    panels = []
    for family, members in families.items():
        own, slopes = among(values, members), among(gradients, members)
        title = f"{transform}({family})" if (transform := own.keys[0]["transform"]) else family
        panels += [
            Lines(title, coloured(own.lines("value", label)), "linear"),
            Lines(
                f"Gradient norm of {family}", coloured(slopes.lines("norm", label)), absence="not recorded"
            ),
        ]
    yield from paged(
        Sheet("scalars", "Learnable scalars", panels, 2, values.notes()), 2 * _SCALARS_ON_A_SHEET
    )


def collapse(survey: Survey) -> Iterator[Sheet]:
    return _by_stack(survey, "collapse", "Rank collapse", _COLLAPSE)


def attention(survey: Survey) -> Iterator[Sheet]:
    return _by_stack(survey, "attention", "Attention", _ATTENTION)


def ranks(survey: Survey) -> Iterator[Sheet]:
    figures = _PHASES | {"peak_memory_bytes": "Peak memory, GiB"}
    grid = survey.table("ranks", ["rank"], list(figures)).ordered(lambda key: key["rank"])
    grid.values["peak_memory_bytes"] = grid.values["peak_memory_bytes"] / (1 << 30)
    panels = [
        _lines_or_map(title, grid, figure, lambda key: f"rank {key['rank']}")
        for figure, title in figures.items()
        if np.isfinite(grid.values[figure]).any()
    ]
    if panels:
        yield Sheet("ranks", "Each rank's timing", panels, min(len(panels), 3), grid.notes())


def paged(sheet: Sheet, panels_each: int) -> Iterator[Sheet]:
    """The page shows only the first."""
    starts = range(0, len(sheet.panels), panels_each)
    for number, start in enumerate(starts, 1):
        yield replace(
            sheet,
            name=sheet.name + f"-{number}" * (number > 1),
            title=sheet.title + f" ({number} of {len(starts)})" * (len(starts) > 1),
            panels=sheet.panels[start : start + panels_each],
            on_page=number == 1,
        )


def _lines_or_map(title: str, grid: Grid, figure: str, label: Callable[[Row], str]) -> Lines | Heat:
    if len(grid.keys) <= _MOST_RANK_LINES:
        # Memory is read on periodic steps only, and the rows between them are no gaps.
        known = replace(grid, present=np.isfinite(grid.values[figure]))
        return Lines(title, coloured(known.lines(figure, label)), "zero")
    return Heat(title, grid.steps, list(map(label, grid.keys)), grid.values[figure], "linear")


def _by_stack(survey: Survey, table: str, title: str, figures: dict[str, str]) -> Iterator[Sheet]:
    grid = single_calls(survey.table(table, ["stack", "name", "cycle"], list(figures)))
    stacks = grid.distinct("stack")
    panels = [
        Lines(
            f"{word}: {stack}" if stack and len(stacks) > 1 else word,
            coloured(grid.where(stack=stack).lines(figure, call_name), is_ordered=True),
            "linear",
        )
        for stack in stacks
        for figure, word in figures.items()
    ]
    if panels:
        first, last = grid.steps.min(), grid.steps.max()
        is_brief = 4 * (last - first) < survey.axis.last - survey.axis.first
        notes = [f"taken only from step {first:.0f} to {last:.0f}"] * bool(is_brief) + grid.notes()
        yield Sheet(table, title, panels, len(figures), notes)
