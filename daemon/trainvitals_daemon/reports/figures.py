"""Draws every figure for which a run has data."""

from collections.abc import Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.importers.log import Log
from trainvitals_daemon.reports.curves import training_curves
from trainvitals_daemon.reports.drawing import STYLE
from trainvitals_daemon.reports.layers import VIEWS, layer_figure, layer_grid


def default_folder(run: Run) -> Path:
    """A log lies among another program's files, where the user may not be allowed to write."""
    return Path(f"{run.name}-figures") if isinstance(run, Log) else run.folder / "figures"


def save_figures(run: Run, folder: Path) -> Iterator[Path]:
    """Replaces its own files in `folder` and touches no others."""
    with matplotlib.rc_context(STYLE):
        for name, figure in _figures(run):
            folder.mkdir(parents=True, exist_ok=True)
            figure.savefig(folder / f"{name}.png", dpi=110)
            yield folder / f"{name}.png"


def _figures(run: Run) -> Iterator[tuple[str, Figure]]:
    steps, incidents = run.rows("steps"), run.rows("alerts")
    if not steps:
        raise UserError(f"{run.folder} has no steps yet")
    yield "training", training_curves(run.name, steps, incidents)
    for name, view in VIEWS.items():
        if (grid := layer_grid(run, view)) is not None:
            yield name, layer_figure(run.name, view, grid, incidents)
