"""A page's charts as data: a description in JSON, and all their numbers in one compressed block."""

import base64
import hashlib
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainvitals.protocol.summary import Floats
from trainvitals_daemon.charts import model
from trainvitals_daemon.charts.grids import Grid, natural_order
from trainvitals_daemon.charts.model import Heat, Lines, Sheet, thinned
from trainvitals_daemon.charts.sheets import sheets_of
from trainvitals_daemon.charts.survey import Survey
from trainvitals_daemon.merge.scalars import Row

# What one page holds, shared among its runs.
TENSOR_CELLS = 240_000
_CURVE_POINTS = 100_000
_EXACT_IN_FLOAT32 = 1 << 24


class _Arrays:
    """Arrays that are equal, such as the steps of many lines, are kept once."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._places: dict[bytes, list[int]] = {}

    def add(self, values: Floats, exact: bool = False) -> list[int]:
        """Its offset, length and bytes per value."""
        largest = np.abs(values[np.isfinite(values)]).max(initial=0)
        width = 8 if largest > (_EXACT_IN_FLOAT32 if exact else np.finfo(np.float32).max) else 4
        packed = values.astype(f"<f{width}").tobytes()
        key = hashlib.sha256(packed).digest() + bytes([width])
        if key not in self._places:
            self._places[key] = [len(self.data), values.size, width]
            self.data += packed + bytes(-len(packed) % 8)
        return self._places[key]


def payload(surveys: Sequence[Survey], names: Sequence[str]) -> dict[str, Any]:
    arrays, points = _Arrays(), _CURVE_POINTS // len(surveys)
    runs = [
        {
            "name": name,
            "steps": [survey.axis.first, survey.axis.last],
            "incidents": [{key: it[key] for key in ("step", "kind", "severity")} for it in survey.incidents],
            "sheets": [
                _sheet(sheet, survey.incidents, arrays, points)
                for sheet in sheets_of(survey)
                if sheet.on_page
            ],
            "tensors": {
                signal: _tensors(grid, arrays)
                for signal in survey.signals
                if (grid := survey.tensors(signal))
            },
        }
        for survey, name in zip(surveys, names, strict=True)
    ]
    colours = {
        "lines": model.PALETTE,
        "severity": model.SEVERITY_COLOURS,
        "heat": model.HEAT_COLOURS,
    }
    return {
        "runs": runs,
        "colours": colours,
        "arrays": base64.b64encode(zlib.compress(arrays.data, 4)).decode(),
    }


def _sheet(sheet: Sheet, incidents: Sequence[Row], arrays: _Arrays, points: int) -> dict[str, Any]:
    panels = [
        {"title": it.title, "xLabel": it.x_label}
        | (_heat(it, incidents, arrays) if isinstance(it, Heat) else _lines(it, arrays, points))
        for it in sheet.panels
    ]
    return {
        "name": sheet.name,
        "title": sheet.title,
        "columns": sheet.columns,
        "notes": sheet.notes,
        "panels": panels,
    }


def _lines(panel: Lines, arrays: _Arrays, points: int) -> dict[str, Any]:
    lines, named = [], set(map(id, panel.legend()))
    for line in panel.lines:
        x, y = thinned(line.x, line.y, points)
        look = {"label": line.label, "colour": line.colour, "style": line.style, "source": line.source}
        lines.append(
            look | {"isMinor": id(line) not in named, "x": arrays.add(x, exact=True), "y": arrays.add(y)}
        )
    return {
        "lines": lines,
        "log": panel.is_logarithmic(),
        "zero": panel.scale == "zero",
        "absence": panel.absence,
    }


def _heat(panel: Heat, incidents: Sequence[Row], arrays: _Arrays) -> dict[str, Any]:
    return {
        "x": arrays.add(panel.x, exact=True),
        "rows": panel.rows if isinstance(panel.rows, list) else panel.rows.tolist(),
        "values": arrays.add(panel.values),
        "scale": panel.scale,
        "limits": panel.limits(),
        "ticks": panel.ticks(),
        "labelled": panel.labelled_rows(),
        "origins": panel.origins(incidents),
        "signal": panel.signal,
    }


def _tensors(grid: Grid, arrays: _Arrays) -> dict[str, Any]:
    """NaN stands where a tensor has no row, and infinity where its value is unknown: only that is a gap."""
    grid = grid.ordered(
        lambda key: (natural_order(key["name"]), -1 if key["cycle"] is None else key["cycle"])
    )
    figures = {
        name: arrays.add(np.where(grid.present & np.isnan(values), np.inf, values))
        for name, values in grid.values.items()
        if np.isfinite(values).any()
    }
    return {
        "keys": [[key["name"], key["cycle"], key["layer"]] for key in grid.keys],
        "steps": arrays.add(grid.steps, exact=True),
        "figures": figures,
        "notes": grid.notes(),
    }
