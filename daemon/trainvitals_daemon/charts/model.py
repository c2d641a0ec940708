"""A figure as data: a sheet of panels, each with lines or a heat map."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.scalars import Row

Style: TypeAlias = Literal["solid", "faint", "dashed", "points"]
PALETTE = ("#2a6fbb", "#e07b1a", "#2c9a55", "#8e5bb5", "#c9418c", "#17a2b0", "#8c6239", "#9a9a1f")
GREY = "#7a7f87"
SEVERITY_COLOURS = {"warning": "#d99100", "critical": "#d62728"}
# Colours at even distances, from the low end.
DEPTH_COLOURS = ("#3b2a85", "#2a6fbb", "#17a2b0", "#4bb35b", "#d9b310", "#e0621a")
HEAT_COLOURS = {
    "ratio": ("#2166ac", "#92c5de", "#f7f7f7", "#f4a582", "#b2182b"),
    "log": ("#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"),
    "linear": ("#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"),
}
_SILENCE_STRIDES = 10
_MOST_IN_LEGEND, _MOST_ROW_LABELS, _MOST_TICKS, _MOST_ORIGINS = 8, 22, 7, 50


@dataclass
class Line:
    """A value that is not finite is a gap. So is an x of NaN."""

    label: str
    x: Floats
    y: Floats
    colour: str = PALETTE[0]
    style: Style = "solid"
    # The signal and the module whose tensors lie behind it.
    source: tuple[str, str] | None = None


@dataclass
class Lines:
    title: str
    lines: list[Line]
    # `auto` turns logarithmic where the values span more than a decade.
    scale: Literal["auto", "spiky", "linear", "zero"] = "auto"
    x_label: str = "step"
    # Why it is empty, if it is.
    absence: str = "no finite values"

    def __post_init__(self) -> None:
        self.lines = [line for line in self.lines if np.isfinite(line.y).any()]

    def is_logarithmic(self) -> bool:
        values = np.concatenate([np.empty(0), *(line.y[np.isfinite(line.y)] for line in self.lines)])
        positive = values[values > 0]
        # A logarithmic axis would hide negative values, and is not worth hiding many zeros.
        if not len(positive) or values.min() < 0 or len(positive) < 0.9 * len(values):
            return False
        if self.scale == "spiky":
            return bool(positive.max() > 20 * np.median(positive))
        return self.scale == "auto" and bool(positive.max() > 10 * positive.min())

    def legend(self) -> list[Line]:
        """Of many lines on a scale of colours, some stand for the rest."""
        named = [
            line
            for line in self.lines
            if line.label and (len(self.lines) > 1 or line.label not in self.title)
        ]
        kinds = ([line for line in named if (line.style == "solid") == it] for it in (True, False))
        chosen = {id(lines[at]) for lines in kinds for at in _spaced(len(lines), _MOST_IN_LEGEND)}
        return [line for line in named if id(line) in chosen]


@dataclass
class Heat:
    """`values` has a row for each of `rows`, which are names or the middles of bins."""

    title: str
    x: Floats
    rows: list[str] | Floats
    values: Floats
    scale: Literal["ratio", "log", "linear"]
    x_label: str = "step"
    # The signal whose tensors lie behind the rows.
    signal: str | None = None

    def __post_init__(self) -> None:
        # Where attempts overlap, the later one shows.
        self.x, last = np.unique(self.x[::-1], return_index=True)
        self.values = self.values[:, ::-1][:, last]

    def limits(self) -> tuple[float, float]:
        """The values at the ends of the colours. Those beyond get the end's colour."""
        values = self.values[np.isfinite(self.values) & ((self.values > 0) | (self.scale == "linear"))]
        if self.scale == "ratio":
            reach = float(np.clip(np.exp(np.abs(np.log(values)).max(initial=0)), 2, 100))
            return 1 / reach, reach
        low, high = (float(values.min()), float(values.max())) if len(values) else (1.0, 1.0)
        # The smallest value must not look like none at all.
        if self.scale == "log" and (self.values == 0).any():
            low /= 3
        if low == high:
            return low - abs(low) / 2, high + abs(high) / 2 or 1
        return (max(low, high * 1e-8) if self.scale == "log" else low), high

    def ticks(self) -> list[float] | None:
        """Round values for a logarithmic colour bar."""
        if self.scale == "linear":
            return None
        low, high = self.limits()
        powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
        for digits in ((1, 2, 5), (1,)):
            values = (float(f"{digit}e{power}") for power in powers for digit in digits)
            if len(ticks := [it for it in values if low <= it <= high]) <= _MOST_TICKS:
                break
        return ticks if len(ticks) > 1 else [low, high]

    def labelled_rows(self) -> list[int]:
        return _spaced(len(self.rows), _MOST_ROW_LABELS) if isinstance(self.rows, list) else []

    def origins(self, incidents: Sequence[Row]) -> list[tuple[int, int, str]]:
        """The step, row and colour of the first that name a layer of this map."""
        layers = list(enumerate(self.rows)) if self.signal else []
        places = (
            [
                (it["step"], at, SEVERITY_COLOURS[it["severity"]])
                for at, layer in layers
                if f"{it['name']}.".startswith(f"{layer}.")
            ]
            for it in incidents[:_MOST_ORIGINS]
        )
        # A module comes before those within it.
        return [found[-1] for found in places if found]


@dataclass
class Sheet:
    """`name` is its file's. Its panels fill rows of `columns`."""

    name: str
    title: str
    panels: Sequence[Lines | Heat]
    columns: int = 2
    notes: list[str] = field(default_factory=list)
    # The page leaves out those that only arrange the lines of others anew.
    on_page: bool = True


def _spaced(count: int, most: int) -> list[int]:
    """At even strides from the first, and the last."""
    stride = max(math.ceil((count - 1) / (most - 1)), 1)
    return [*range(0, count - 1 - stride // 2, stride), count - 1][:count]


def colours(count: int, is_ordered: bool = False) -> list[str]:
    """Distinct ones for a few lines, and otherwise a scale from the first line to the last."""
    if count <= (2 if is_ordered else len(PALETTE)):
        return list(PALETTE[:count])
    stops = np.array([list(bytes.fromhex(colour[1:])) for colour in DEPTH_COLOURS])
    places = np.linspace(0, len(stops) - 1, count)
    channels = np.array([np.interp(places, range(len(stops)), channel) for channel in stops.T])
    return [f"#{bytes(colour.tolist()).hex()}" for colour in channels.T.round().astype(int)]


def coloured(lines: Iterable[Line], is_ordered: bool = False) -> list[Line]:
    listed = list(lines)
    for line, colour in zip(listed, colours(len(listed), is_ordered), strict=True):
        line.colour = colour
    return listed


def broken(steps: Floats, values: Floats, at_silences: bool = False) -> tuple[Floats, Floats]:
    """A line must not run back from one attempt's end to the next one's start, or bridge a long silence."""
    strides = np.diff(steps)
    longest = _SILENCE_STRIDES * np.median(np.abs(strides)) if at_silences and len(strides) else np.inf
    breaks = np.flatnonzero((strides <= 0) | (strides > longest)) + 1
    return np.insert(steps.astype(float), breaks, np.nan), np.insert(values.astype(float), breaks, np.nan)


def thinned(steps: Floats, values: Floats, most: int) -> tuple[Floats, Floats]:
    """About `most` points of a long line: each stretch's lowest and highest, so that peaks survive."""
    if len(values) <= most:
        return steps, values
    width = -(-len(values) // (most // 2))
    stretches = np.pad(values, (0, -len(values) % width), constant_values=np.nan).reshape(-1, width)
    finite, starts = np.isfinite(stretches), np.arange(0, len(values), width)
    lowest = starts + np.where(finite, stretches, np.inf).argmin(1)
    highest = starts + np.where(finite, stretches, -np.inf).argmax(1)
    kept = np.unique(np.concatenate([lowest, highest, np.flatnonzero(np.isnan(steps))]))
    return steps[kept], values[kept]
