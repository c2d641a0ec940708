"""The application, and the options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

app = typer.Typer(
    help="Training-health telemetry for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Config = Annotated[Path | None, Option(help="A TOML file of settings.")]
Endpoint = Annotated[str | None, Option(metavar="URL", help="Where ranks meet the daemon: ipc:// or tcp://.")]
Archive = Annotated[str | None, Option(metavar="DIR", help="The archive folder.", show_default="vitals")]
Metrics = Annotated[
    str | None, Option(metavar="HOST:PORT", help="For /metrics and /healthz.", show_default="127.0.0.1:9877")
]
Listen = Annotated[str | None, Option(metavar="URL", help="tcp://HOST:PORT, for other nodes' daemons.")]
Upstream = Annotated[str | None, Option(metavar="URL", help="The --listen of the daemon to forward to.")]
Keys = Annotated[str | None, Option(metavar="DIR", help="The folder from `keygen`, for TCP beyond loopback.")]
