"""The few lines that `run` and `demo` end with."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from trainvitals_daemon.analysis.series import series
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.detectors.incidents import describe
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.ingest.status import AttemptStatus
from trainvitals_daemon.terminal.console import STYLES, plain_console

_MAX_INCIDENTS = 10
# Of a longer run only the end is read, so that the summary never holds up the job's exit.
_MAX_STEPS = 20_000

# Standard output belongs to the job.
console = plain_console(stderr=True)


def print_summary(attempts: Sequence[AttemptStatus], suggest_report: bool = True) -> None:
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
            if suggest_report:
                console.print(f"  report     trainvitals report {shlex.quote(attempt.folder)}")


def _print_figures(attempt: AttemptStatus) -> None:
    if not attempt.folder:
        raise UserError("it could not be written")
    run = Run(Path(attempt.folder), all_attempts=True)
    is_long = attempt.steps > _MAX_STEPS
    steps = (run.recent() if is_long else run).frame("steps", columns=["loss", "grad_norm"])
    steps = steps.filter(attempt=attempt.attempt)
    incidents = [row for row in run.rows("alerts") if row["attempt"] == attempt.attempt]
    for label, column in (("loss", "loss"), ("grad norm", "grad_norm")):
        known = series(steps, column)
        if values := known.values.tolist():
            peak = max(values, key=lambda value: value if value == value else 0)
            start, since = (f"step {known.steps[0]}", " since") if is_long else ("first", "")
            ends = f"{values[0]:.4g} at {start}, {values[-1]:.4g} at last"
            console.print(f"  {label:10} {ends}, {peak:.4g} at most{since}")
    for incident in incidents[:_MAX_INCIDENTS]:
        console.print(f"  {describe(incident)}", style=STYLES[incident["severity"]])
    if len(incidents) > _MAX_INCIDENTS:
        console.print(f"  and {len(incidents) - _MAX_INCIDENTS} more incidents")
    elif attempt.forwards:
        console.print("  the job's incidents are at the root")
    elif not incidents:
        console.print("  no incidents", style="green")
