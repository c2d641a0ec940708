"""The residual stream's norm and variance: by stack, part, layer and cycle."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from trainvitals_daemon.archive.runs import folder_name
from trainvitals_daemon.charts.grids import Grid, natural_order
from trainvitals_daemon.charts.model import Line, Lines, Sheet, coloured
from trainvitals_daemon.charts.survey import Survey
from trainvitals_daemon.merge.scalars import Row

_MEASURES = {"token_norm": "Norm", "var": "Variance"}
_RATIOS = {"norm_ratio": "Norm", "var_ratio": "Variance"}
_LAYERS_IN_A_ROW, _LAYERS_ON_A_SHEET = 6, 24
_POOLED = "#222222"


def stack_means(survey: Survey) -> Iterator[Sheet]:
    grid = survey.stacks.where(cycle=None)
    if by_stack := _by_stack(grid):
        yield _sheet("residual-means", "Residual stream: means over layers", by_stack, _MEASURES, _part)
    if any(np.isfinite(grid.values[figure]).any() for figure in _RATIOS):
        yield _sheet("depth-ratios", "Depth: last layer over first", by_stack, _RATIOS, _part)


def stack_layers(survey: Survey) -> Iterator[Sheet]:
    grid = survey.residual.where(lambda key: key["stack"]).ordered(lambda key: natural_order(key["layer"]))
    outputs = {}
    for stack in grid.distinct("stack"):
        own, file = grid.where(stack=stack), folder_name(stack)
        for cycle in own.distinct("cycle"):
            rows, when = own.where(cycle=cycle), "" if cycle is None else f", cycle {cycle}"
            name = f"residual-layers-{file}" if cycle is None else f"residual-cycle-{file}-{cycle}"
            sheet = _sheet(
                name,
                f"Residual stream in {stack}{when}: a line per layer",
                _by_part(rows),
                _MEASURES,
                _layer,
                True,
            )
            yield replace(sheet, on_page=cycle is None)
        pooled = own.where(cycle=None)
        yield from _layer_columns(pooled, stack)
        # The last part of a block gives its output.
        last = {key["layer"]: at for at, key in enumerate(pooled.keys)}
        outputs[stack] = pooled.take(list(last.values()))
    if len(outputs) > 1:
        sheet = _sheet(
            "stacks-by-layer", "Stacks side by side: each block's output", outputs, _MEASURES, _layer, True
        )
        yield replace(sheet, on_page=False)


def stack_cycles(survey: Survey) -> Iterator[Sheet]:
    stacks = survey.stacks.ordered(lambda key: -1 if key["cycle"] is None else key["cycle"])
    looping = sorted(stacks.where(_is_call).distinct("stack"), key=natural_order)
    ratios = survey.table("cycles", ["stack", "part", "name"], [*_RATIOS, "norm_spread", "var_spread"])
    means, outputs = ratios.where(name=None), {}
    for stack in looping:
        own, file = stacks.where(stack=stack), folder_name(stack)
        title = f"Cycles of {stack} against their pooled mean"
        yield _sheet(f"cycles-{file}", title, _by_part(own), _MEASURES, _cycle, True)
        outputs[stack] = own.where(_is_call, part=own.distinct("part")[-1])
        yield _unroll(stack, outputs[stack], ratios.where(stack=stack, part=own.distinct("part")[-1]))
    if means:
        yield _sheet("cycle-ratios", "Cycles: last call over first", _by_stack(means), _RATIOS, _part)
    if len(outputs) > 1:
        sheet = _sheet("stacks-by-cycle", "Stacks side by side: each cycle", outputs, _MEASURES, _cycle, True)
        yield replace(sheet, on_page=False)


def _unroll(stack: str, calls: Grid, ratios: Grid) -> Sheet:
    panels = []
    for (figure, word), spread in zip(_MEASURES.items(), ("norm_spread", "var_spread"), strict=True):
        spreads = ratios.where(lambda key: key["name"]).ordered(lambda key: natural_order(key["name"]))
        mean = ratios.where(name=None).lines(spread, lambda _: "mean over layers")
        panels += [
            Lines(f"{word} of each call", _lines(calls, figure, _cycle, True)),
            Lines(f"{word} over the first call's", _lines(calls, f"relative_{figure}", _cycle, True)),
            Lines(
                f"{word}: largest call over smallest",
                _lines(spreads, spread, lambda key: key["name"], True) + _pooled(mean),
            ),
        ]
    notes = [f"means over layers, after {_part(calls.keys[0])}", *calls.notes()]
    return Sheet(f"unroll-{folder_name(stack)}", f"Unroll stability of {stack}", panels, 3, notes)


def _layer_columns(grid: Grid, stack: str) -> Iterator[Sheet]:
    layers = grid.distinct("layer")
    width = len(layers) if len(layers) <= _LAYERS_IN_A_ROW else _LAYERS_IN_A_ROW
    for number, start in enumerate(range(0, len(layers), _LAYERS_ON_A_SHEET), 1):
        shown = layers[start : start + _LAYERS_ON_A_SHEET]
        panels = [
            Lines(f"{word}: {layer}", _lines(grid.where(layer=layer), figure, _part))
            if layer
            else Lines("", [])
            for at in range(0, len(shown), width)
            for figure, word in _MEASURES.items()
            for layer in [*shown[at : at + width], *[None] * width][:width]
        ]
        name = f"residual-columns-{folder_name(stack)}" + f"-{number}" * (len(layers) > _LAYERS_ON_A_SHEET)
        yield Sheet(
            name,
            f"Residual stream in {stack}: a column per layer",
            panels,
            width,
            grid.notes(),
            on_page=False,
        )


def _sheet(
    name: str,
    title: str,
    columns: dict[str, Grid],
    figures: dict[str, str],
    label: Callable[[Row], str],
    is_ordered: bool = False,
) -> Sheet:
    """A row for each figure, and a column for each grid. One grid alone has its figures side by side."""
    panels = [
        Lines(f"{word}: {heading}" if heading else word, _lines(grid, figure, label, is_ordered))
        for figure, word in figures.items()
        for heading, grid in columns.items()
    ]
    return Sheet(name, title, panels, min(max(len(columns), 2), 4), next(iter(columns.values())).notes())


def _lines(grid: Grid, figure: str, label: Callable[[Row], str], is_ordered: bool = False) -> list[Line]:
    """Beside the lines of single calls, the one that pools them is dashed."""
    calls = grid.where(_is_call)
    lines = coloured((calls or grid).lines(figure, label), is_ordered)
    for line in lines if label is _layer else ():
        line.source = "residual", line.label
    return lines + _pooled(grid.where(cycle=None).lines(figure, label) if calls else [])


def _pooled(lines: list[Line]) -> list[Line]:
    return [replace(line, colour=_POOLED, style="dashed") for line in lines]


def _by_stack(grid: Grid) -> dict[str, Grid]:
    """A model's only stack needs no heading."""
    stacks = sorted(grid.distinct("stack"), key=natural_order)
    return {stack if len(stacks) > 1 else "": grid.where(stack=stack) for stack in stacks}


def _by_part(grid: Grid) -> dict[str, Grid]:
    return {f"after {_part({'part': part})}": grid.where(part=part) for part in grid.distinct("part")}


def _is_call(key: Row) -> bool:
    return key.get("cycle") is not None


def _part(key: Row) -> str:
    return str(key["part"] or "the block")


def _layer(key: Row) -> str:
    return str(key["layer"])


def _cycle(key: Row) -> str:
    return f"cycle {key['cycle']}" if _is_call(key) else "pooled"
