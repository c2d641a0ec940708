"""The commands that run, steer and check a daemon."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trainvitals.protocol import settings
from trainvitals.protocol.selection import SETTABLE_KEYS
from trainvitals_daemon.cli.app import Archive, Config, Endpoint, Keys, Listen, Metrics, Upstream, app


@app.command()
def daemon(
    endpoint: Endpoint = None,
    archive: Archive = None,
    metrics: Metrics = None,
    listen: Listen = None,
    upstream: Upstream = None,
    keys: Keys = None,
    config: Config = None,
) -> None:
    """Merge this node's ranks, serve metrics, raise alerts and write the archive."""
    links = {"endpoint": endpoint, "listen": listen, "upstream": upstream, "keys": keys}
    loaded = settings.load(config, {"archive": archive, "metrics": metrics, **links})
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
    listen: Listen = None,
    upstream: Upstream = None,
    keys: Keys = None,
    config: Config = None,
) -> None:
    """Run a command with the probe on, starting a daemon if none is up."""
    from trainvitals_daemon.cli.launch import launch

    links = {"endpoint": endpoint, "listen": listen, "upstream": upstream, "keys": keys}
    outcome = launch(command, config, {"run": name, "archive": archive, "metrics": metrics, **links})
    from trainvitals_daemon.cli.summary import print_summary

    print_summary(outcome.attempts)
    raise typer.Exit(outcome.status)


@app.command()
def demo(archive: Archive = None, metrics: Metrics = None) -> None:
    """Train a small transformer on two ranks, poison one batch, and show the alert."""
    from trainvitals_daemon.cli.demo import run_demo

    raise typer.Exit(run_demo({"archive": archive, "metrics": metrics}))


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
    keys: Keys = None,
    config: Config = None,
) -> None:
    """Change what a live run takes, or silence an alert."""
    from trainvitals_daemon.cli.change import change

    print(change(settings.load(config, {"endpoint": endpoint, "keys": keys}), assignments, run, at))


@app.command()
def doctor(endpoint: Endpoint = None, keys: Keys = None, config: Config = None) -> None:
    """Explain why no data arrives. Run it in the trainer's environment."""
    from trainvitals_daemon.cli.doctor import examine

    raise typer.Exit(0 if examine(settings.load(config, {"endpoint": endpoint, "keys": keys})) else 1)


@app.command()
def keygen(
    folder: Annotated[Path, Argument(metavar="DIR")] = Path("keys"),
    name: Annotated[str | None, Option(help="Add one more key that the root accepts.")] = None,
) -> None:
    """Make the keys that TCP beyond loopback needs."""
    from trainvitals_daemon.cli.keygen import make_keys

    print(make_keys(folder, name))
