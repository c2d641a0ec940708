"""The command line. Each command imports what it needs, so that --help stays quick."""

import os
import sys

from trainvitals.protocol.settings import SettingsError
from trainvitals_daemon.cli import commands, deploying, reading  # noqa: F401 - each adds its commands
from trainvitals_daemon.cli.app import app
from trainvitals_daemon.errors import UserError


def main() -> None:
    try:
        app(prog_name="trainvitals")
    except (UserError, SettingsError) as error:
        sys.exit(f"trainvitals: {error}")
    except OSError as error:
        where = f": {os.fsdecode(error.filename)}" if error.filename else ""
        sys.exit(f"trainvitals: {error.strerror or error}{where}")
