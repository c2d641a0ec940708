"""The commands that read a run."""

import contextlib
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.cli.app import app

Table = StrEnum("Table", list(TABLES))  # type: ignore[misc]


class Format(StrEnum):
    csv = "csv"
    jsonl = "jsonl"


Source = Annotated[
    Path, Argument(help="A run folder, ARCHIVE/RUN, live or finished, or another trainer's log.")
]
AllAttempts = Annotated[bool, Option("--all-attempts", help="Also the steps that a later attempt ran again.")]


@app.command()
def export(
    source: Source,
    table: Annotated[Table, Option(case_sensitive=False)] = Table("steps"),  # noqa: B008
    format: Annotated[
        Format | None, Option(case_sensitive=False, show_default="by the output's suffix, else csv")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", show_default="standard output")] = None,
    all_attempts: AllAttempts = False,
) -> None:
    """Write one table of a run, with each row's latest revision."""
    from trainvitals_daemon.reports.export import as_csv, as_jsonl
    from trainvitals_daemon.source import open_source

    is_jsonl = format is Format.jsonl if format else output is not None and output.suffix.lower() == ".jsonl"
    pieces = (as_jsonl if is_jsonl else as_csv)(open_source(source, all_attempts), table.value)
    # A source that cannot be read must not cost the user an existing file.
    first = next(pieces, b"")
    with output.open("wb") if output else contextlib.nullcontext(sys.stdout.buffer) as file:
        file.write(first)
        file.writelines(pieces)


@app.command()
def plot(
    source: Source,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", show_default="SOURCE/figures; for a log, ./NAME-figures"),
    ] = None,
    all_attempts: AllAttempts = False,
) -> None:
    """Draw a run's training curves and per-layer figures as PNG files."""
    from trainvitals_daemon.reports.figures import default_folder, save_figures
    from trainvitals_daemon.source import open_source

    opened = open_source(source, all_attempts)
    for path in save_figures(opened, output or default_folder(opened)):
        print(path)
