"""The few lines that `run` and `demo` end with."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.detectors.incidents import describe
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.ingest.status import AttemptStatus
from trainvitals_daemon.merge.scalars import Row

_MAX_INCIDENTS = 10
_STYLES = {"warning": "yellow", "critical": "bold red"}

# Standard output belongs to the job, and names are the user's text.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_summary(attempts: Sequence[AttemptStatus]) -> None:
    if not attempts:
        console.print(
            "trainvitals: no training step arrived. Run `trainvitals doctor` with the job's Python."
        )
    for attempt in attempts:
        ranks = f"{attempt.world_size} rank{'s' * (attempt.world_size != 1)}"
        console.print(
            f"\n{attempt.run}, attempt {attempt.attempt}: {attempt.steps} steps on {ranks}", style="bold"
        )
        try:
            _print_figures(attempt)
        except UserError as error:
            console.print(f"  the archive cannot be read from here: {error}")
        if attempt.frames_lost:
            console.print(f"  {attempt.frames_lost} frames were lost", style="yellow")
        for note in attempt.notes:
            console.print(f"  note: {note}")
        if attempt.folder:
            console.print(f"  archive    {shlex.quote(attempt.folder)}")


def _print_figures(attempt: AttemptStatus) -> None:
    if not attempt.folder:
        raise UserError("it could not be written")
    run = Run(Path(attempt.folder), all_attempts=True)
    steps, incidents = (
        [row for row in run.rows(table) if row["attempt"] == attempt.attempt] for table in ("steps", "alerts")
    )
    for label, column in (("loss", "loss"), ("grad norm", "grad_norm")):
        if values := _known(steps, column):
            peak = max(values, key=lambda value: value if value == value else 0)
            console.print(
                f"  {label:10} {values[0]:.4g} at first, {values[-1]:.4g} at last, {peak:.4g} at most"
            )
    for incident in incidents[:_MAX_INCIDENTS]:
        console.print(f"  {describe(incident)}", style=_STYLES[incident["severity"]])
    if len(incidents) > _MAX_INCIDENTS:
        console.print(f"  and {len(incidents) - _MAX_INCIDENTS} more incidents")
    elif not incidents:
        console.print("  no incidents", style="green")


def _known(rows: Sequence[Row], column: str) -> list[float]:
    return [row[column] for row in rows if row[column] is not None]
