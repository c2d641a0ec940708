"""The per-node daemon, the archive and the command line. Nothing here imports torch.

In a notebook, `open_run("vitals/RUN").frame("steps")` gives a table as a Polars data frame.
"""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainvitals_daemon.archive.reader import Run


def open_run(source: str | os.PathLike[str], all_attempts: bool = False) -> "Run":
    """A run folder, live or finished, or another trainer's log. Else raises `errors.UserError`."""
    from pathlib import Path

    from trainvitals_daemon.source import open_source

    return open_source(Path(source).expanduser(), all_attempts)
