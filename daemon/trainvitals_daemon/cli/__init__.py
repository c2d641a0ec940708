"""The command line. Each command imports what it needs, so that --help stays quick."""

import sys

from trainvitals_daemon.cli import commands, deploying, judging, reading  # noqa: F401 - each adds its commands
from trainvitals_daemon.cli.app import app
from trainvitals_daemon.errors import EXPECTED, explain


def main() -> None:
    try:
        app(prog_name="trainvitals")
    except EXPECTED as error:
        sys.exit(explain(error))
