"""The commands that read a run."""

import contextlib
import gzip
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from trainvitals.protocol import settings
from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.cli.app import Config, Endpoint, Keys, app
from trainvitals_daemon.errors import UserError

if TYPE_CHECKING:
    from trainvitals_daemon.archive.reader import Run

Table = StrEnum("Table", list(TABLES))  # type: ignore[misc]


class Format(StrEnum):
    csv = "csv"
    jsonl = "jsonl"
    xlsx = "xlsx"
    parquet = "parquet"
    tensorboard = "tensorboard"
    module_diag = "module-diag"
    expert_freq = "expert-freq"


_BINARY = (Format.xlsx, Format.parquet, Format.tensorboard)
# CSV under such a name would pass for what it is not.
_FOREIGN_SUFFIXES = ("json", "ndjson", "tsv", "xls", "ods", "feather", "arrow", "zip", "bz2", "xz", "zst")
_SOURCE_HELP = "A run folder, ARCHIVE/RUN, live or finished, or another trainer's log."
Source = Annotated[Path, Argument(help=_SOURCE_HELP)]
AllAttempts = Annotated[bool, Option("--all-attempts", help="Also the steps that a later attempt ran again.")]
AsJson = Annotated[bool, Option("--json", help="As one JSON object.")]
Steps = Annotated[
    str | None, Option(metavar="FIRST:LAST", help="Only these steps. Either end may be left out.")
]


@app.command()
def analyze(
    source: Source,
    as_json: AsJson = False,
    steps: Steps = None,
    all_attempts: AllAttempts = False,
) -> None:
    """Sum up a run: verdict, incidents, loss, gradients, schedule, throughput, depth and experts."""
    from trainvitals_daemon.analysis.series import read_curves
    from trainvitals_daemon.analysis.summary import analyse
    from trainvitals_daemon.terminal.analysis import print_analysis
    from trainvitals_daemon.terminal.console import progress

    run = open_run(source, steps, all_attempts)
    with progress([run]):
        analysis = analyse(run, read_curves(run))
    (print_json if as_json else print_analysis)(analysis)


@app.command()
def export(
    source: Source,
    table: Annotated[Table, Option(case_sensitive=False)] = Table("steps"),  # noqa: B008
    format: Annotated[
        Format | None, Option(case_sensitive=False, show_default="by the output's suffix, else csv")
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A file; for tensorboard, a folder.", show_default="standard output"),
    ] = None,
    steps: Steps = None,
    all_attempts: AllAttempts = False,
) -> None:
    """Write one table of a run, with each row's latest revision."""
    from trainvitals_daemon.analysis.series import read_curves
    from trainvitals_daemon.reports import events, export, layouts
    from trainvitals_daemon.terminal.console import progress

    name = output.name.lower() if output else ""
    format = format or _format_of(name.removesuffix(".gz"))
    if format in _BINARY and output is None and sys.stdout.isatty():
        raise UserError(f"{format} is not for a terminal; give a path with -o")
    write = {
        Format.csv: export.as_csv,
        Format.jsonl: export.as_jsonl,
        Format.xlsx: export.as_xlsx,
        Format.parquet: export.as_parquet,
        Format.tensorboard: events.as_tensorboard,
        Format.module_diag: layouts.as_module_diag,
        Format.expert_freq: layouts.as_expert_freq,
    }[format]
    run, standard_output = open_run(source, steps, all_attempts), sys.stdout.buffer
    if steps:
        # It refuses a range without steps.
        read_curves(run)
    with progress([run], spinner=output is not None):
        pieces = write(run, table.value)
        # A source that cannot be read must not cost the user an existing file.
        first = next(pieces, b"")
        if format is Format.tensorboard and output and "tfevents" not in output.name:
            output.mkdir(parents=True, exist_ok=True)
            output /= f"events.out.tfevents.0.trainvitals.{table.value}"
        create = gzip.open if output and output.suffix.lower() == ".gz" else open
        with create(output, "wb") if output else contextlib.nullcontext(standard_output) as file:
            file.write(first)
            file.writelines(pieces)


@app.command()
def plot(
    source: Source,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", show_default="SOURCE/figures, else ./NAME-figures"),
    ] = None,
    steps: Steps = None,
    all_attempts: AllAttempts = False,
) -> None:
    """Draw every figure for which a run has data, as PNG files."""
    from trainvitals_daemon.reports.figures import save_figures
    from trainvitals_daemon.source import default_output
    from trainvitals_daemon.terminal.console import progress

    run = open_run(source, steps, all_attempts)
    with progress([run], spinner=False):
        for path in save_figures(run, output or default_output(run, "figures")):
            print(path, flush=True)


@app.command()
def report(
    sources: Annotated[
        list[Path], Argument(metavar="SOURCE...", help=f"{_SOURCE_HELP} Several are overlaid.")
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", show_default="SOURCE/report.html, else ./NAME-report.html"),
    ] = None,
    steps: Steps = None,
    all_attempts: AllAttempts = False,
) -> None:
    """Write one HTML page that works offline: verdict, incidents and interactive charts."""
    from trainvitals_daemon.page.report import content, page, save
    from trainvitals_daemon.source import default_output
    from trainvitals_daemon.terminal.console import progress

    runs = [open_run(source, steps, all_attempts) for source in sources]
    with progress(runs):
        html = page(content(runs))
    output = output or (default_output(runs[0], "report.html") if len(runs) == 1 else Path("report.html"))
    save(html, output)
    print(output)


@app.command()
def view(
    archive: Annotated[
        Path | None, Argument(help="An archive, or one SOURCE.", show_default="the setting `archive`")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1. 0 takes a free one.")] = 9879,
    config: Config = None,
) -> None:
    """Serve a list of runs and each one's report, live, to this machine's browser."""
    from trainvitals_daemon.page.server import Viewer

    with Viewer(archive or Path(settings.load(config, {}).archive).expanduser(), port) as viewer:
        print(f"http://127.0.0.1:{viewer.server_port}/", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            viewer.serve_forever()


@app.command()
def top(
    source: Annotated[
        Path | None,
        Argument(help="A SOURCE or an archive.", show_default="this machine's live runs, and the archive"),
    ] = None,
    every: Annotated[float, Option(min=0.1, max=3600, metavar="SECONDS", help="Between updates.")] = 2,
    once: Annotated[
        bool, Option("--once", help="Print one screen, as when the output is not a terminal.")
    ] = False,
    endpoint: Endpoint = None,
    keys: Keys = None,
    config: Config = None,
) -> None:
    """Watch runs, open incidents, the worst layers and the ranks in the terminal."""
    from trainvitals_daemon.terminal.top import watch

    watch(source, settings.load(config, {"endpoint": endpoint, "keys": keys}), every, once)


def _format_of(name: str) -> Format:
    suffix = Path(name).suffix[1:]
    if suffix in _FOREIGN_SUFFIXES:
        raise UserError(
            f"there is no .{suffix} export; use .csv, .jsonl, .xlsx or .parquet, or give --format"
        )
    return Format.__members__.get(suffix, Format.csv)


def print_json(result: object) -> None:
    import msgspec

    from trainvitals_daemon.archive.format import json_line

    sys.stdout.buffer.write(msgspec.json.format(json_line(msgspec.to_builtins(result))) + b"\n")


def open_run(source: Path, steps: str | None, all_attempts: bool = False) -> "Run":
    from trainvitals_daemon.source import open_source, parse_steps

    span = parse_steps(steps)
    return open_source(source, all_attempts).between(*span)
