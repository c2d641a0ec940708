"""Saves every figure for which a run has data."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import matplotlib

from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.charts.sheets import sheets_of
from trainvitals_daemon.charts.survey import Survey
from trainvitals_daemon.reports.drawing import STYLE, draw_sheet


def save_figures(run: Run, folder: Path) -> Iterator[Path]:
    """Replaces its own files in `folder` and touches no others."""
    survey = Survey(run)
    folder.mkdir(parents=True, exist_ok=True)
    for sheet in sheets_of(survey):
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():
            # A name in a script that the font lacks is drawn as boxes.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            draw_sheet(sheet, run.name, survey.incidents).savefig(folder / f"{sheet.name}.png", dpi=100)
        yield folder / f"{sheet.name}.png"
