"""The commands whose exit code is a verdict."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainvitals_daemon.cli.app import app
from trainvitals_daemon.cli.reading import AsJson, Source, Steps, open_run, print_json
from trainvitals_daemon.errors import EXPECTED, explain
from trainvitals_daemon.judging.presets import Preset

_NO_VERDICT = 2


@app.command()
def compare(
    a: Annotated[Path, Argument(metavar="A", help="A run folder or a log.")],
    b: Annotated[Path, Argument(metavar="B", help="Another.")],
    preset: Annotated[Preset, Option(case_sensitive=False, help="The tolerances.")] = Preset.different_layout,
    rtol: Annotated[
        float | None, Option(min=0, help="Relative tolerance.", show_default="the preset's")
    ] = None,
    atol: Annotated[float, Option(min=0, help="Absolute tolerance.")] = 0,
    as_json: AsJson = False,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Also write a page with both runs overlaid."),
    ] = None,
    steps: Steps = None,
) -> None:
    """Find the first step, stage and tensor at which two runs part. Exits 0 same, 1 different, 2 unknown."""
    from trainvitals_daemon.judging import compare as comparing
    from trainvitals_daemon.page.report import comparison_page, save
    from trainvitals_daemon.terminal.console import progress
    from trainvitals_daemon.terminal.judging import print_comparison

    with _errors_as_no_verdict():
        runs = [open_run(source, steps) for source in (a, b)]
        with progress(runs):
            comparison = comparing.compare(runs[0], runs[1], preset, rtol, atol)
            if output:
                save(comparison_page(runs, comparison), output)
    (print_json if as_json else print_comparison)(comparison)
    sys.exit(comparing.EXIT_CODES[comparison.verdict])


@app.command()
def verify(
    source: Source,
    log: Annotated[Path | None, Option(metavar="FILE", help="The trainer's own log of the same run.")] = None,
    rtol: Annotated[float, Option(min=0, help="Relative tolerance.")] = 0.01,
    as_json: AsJson = False,
    steps: Steps = None,
) -> None:
    """Check a run's gradient norm, reduction, replicas and audit. Exits 0 pass, 1 fail, 2 no data."""
    from trainvitals_daemon.judging import verify as verifying
    from trainvitals_daemon.terminal.console import progress
    from trainvitals_daemon.terminal.judging import print_verification

    with _errors_as_no_verdict():
        run = open_run(source, steps)
        with progress([run]):
            verification = verifying.verify(run, open_run(log, steps) if log else None, rtol)
    (print_json if as_json else print_verification)(verification)
    sys.exit(verifying.EXIT_CODES[verification.verdict])


@contextlib.contextmanager
def _errors_as_no_verdict() -> Iterator[None]:
    """The usual 1 would read as a verdict."""
    try:
        yield
    except EXPECTED as error:
        print(explain(error), file=sys.stderr)
        sys.exit(_NO_VERDICT)
