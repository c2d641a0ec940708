"""The commands and their options."""

import contextlib
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trainvitals.protocol import settings
from trainvitals.protocol.catalogue import TABLES
from trainvitals.protocol.selection import SETTABLE_KEYS

app = typer.Typer(
    help="Training-health telemetry for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Table = StrEnum("Table", list(TABLES))  # type: ignore[misc]


class Format(StrEnum):
    csv = "csv"
    jsonl = "jsonl"


Config = Annotated[Path | None, Option(help="A TOML file of settings.")]
Endpoint = Annotated[str | None, Option(metavar="URL", help="Where ranks meet the daemon: ipc:// or tcp://.")]
Archive = Annotated[str | None, Option(metavar="DIR", help="The archive folder.", show_default="vitals")]
Metrics = Annotated[
    str | None, Option(metavar="HOST:PORT", help="For /metrics and /healthz.", show_default="127.0.0.1:9877")
]
Source = Annotated[
    Path, Argument(help="A run folder, ARCHIVE/RUN, live or finished, or another trainer's log.")
]
AllAttempts = Annotated[bool, Option("--all-attempts", help="Also the steps that a later attempt ran again.")]


@app.command()
def daemon(
    endpoint: Endpoint = None, archive: Archive = None, metrics: Metrics = None, config: Config = None
) -> None:
    """Merge this node's ranks, serve metrics, raise alerts and write the archive."""
    loaded = settings.load(config, {"endpoint": endpoint, "archive": archive, "metrics": metrics})
    from trainvitals_daemon.cli.serve import serve

    serve(loaded)


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], Argument(metavar="-- COMMAND...")],
    name: Annotated[
        str | None, Option(metavar="RUN", help="The run's name. Reuse it to add an attempt.")
    ] = None,
    endpoint: Endpoint = None,
    archive: Archive = None,
    metrics: Metrics = None,
    config: Config = None,
) -> None:
    """Run a command with the probe on, starting a daemon if none is up."""
    from trainvitals_daemon.cli.launch import launch

    outcome = launch(
        command, config, {"run": name, "endpoint": endpoint, "archive": archive, "metrics": metrics}
    )
    from trainvitals_daemon.cli.summary import print_summary

    print_summary(outcome.attempts)
    raise typer.Exit(outcome.status)


@app.command()
def demo(archive: Archive = None, metrics: Metrics = None) -> None:
    """Train a small transformer on two ranks, poison one batch, and show the alert."""
    from trainvitals_daemon.cli.demo import run_demo

    raise typer.Exit(run_demo({"archive": archive, "metrics": metrics}))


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


@app.command("set")
def set_(
    assignments: Annotated[
        list[str], Argument(metavar="KEY=VALUE...", help=f"Of {', '.join(SETTABLE_KEYS)}.")
    ],
    run: Annotated[str | None, Option(help="Which run, if several are live.")] = None,
    at: Annotated[
        int | None,
        Option(
            min=1, max=1 << 52, metavar="STEP", help="The first step.", show_default="the next that is sure"
        ),
    ] = None,
    endpoint: Endpoint = None,
    config: Config = None,
) -> None:
    """Change what a live run takes, or silence an alert."""
    from trainvitals_daemon.cli.change import change

    print(change(settings.load(config, {"endpoint": endpoint}), assignments, run, at))


@app.command()
def doctor(endpoint: Endpoint = None, config: Config = None) -> None:
    """Explain why no data arrives. Run it in the trainer's environment."""
    from trainvitals_daemon.cli.doctor import examine

    raise typer.Exit(0 if examine(settings.load(config, {"endpoint": endpoint})) else 1)
