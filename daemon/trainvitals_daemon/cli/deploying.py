"""The commands that put dashboards and deploy files in place."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trainvitals.protocol import settings
from trainvitals_daemon.cli.app import Config, app

grafana = typer.Typer(help="Publish the dashboards.", no_args_is_help=True)
app.add_typer(grafana, name="grafana")


@grafana.command()
def push(
    url: Annotated[str | None, Option(help="Grafana's address.", show_default="the setting grafana")] = None,
    folder: Annotated[str, Option(metavar="TITLE", help="Made if it is missing.")] = "trainvitals",
    token_file: Annotated[
        str | None,
        Option(metavar="FILE", help="Holds a service-account token.", show_default="GRAFANA_TOKEN's value"),
    ] = None,
    config: Config = None,
) -> None:
    """Create or replace the dashboards in a folder of Grafana."""
    from trainvitals_daemon.deployment import push
    from trainvitals_daemon.sinks.grafana import access

    loaded = settings.load(config, {"grafana": url, "grafana_token_file": token_file})
    for line in push.push(access(loaded), folder):
        print(line, flush=True)


@app.command()
def deploy_files(
    folder: Annotated[Path, Argument(metavar="DIR")] = Path("trainvitals-files"),
    docs_url: Annotated[
        str, Option(metavar="URL", help="Where you publish DIR/docs, for the alert rules' runbook links.")
    ] = "",
    force: Annotated[bool, Option("--force", help="Overwrite files that differ.")] = False,
) -> None:
    """Write out the dashboards and the files for systemd, Kubernetes, Slurm, Compose and Prometheus."""
    from trainvitals_daemon.deployment.files import write_files

    count = len(write_files(folder, docs_url, force))
    print(f"Wrote {count} files in {folder}. Start with {folder / 'docs/deploy.md'}.")
