"""The setting `retention_days`. It deletes only files that a daemon wrote."""

import contextlib
import logging
import time
from collections.abc import Collection
from pathlib import Path

from trainvitals_daemon.archive import format

_log = logging.getLogger(__name__)


def expire(archive: Path, days: float, live: Collection[Path]) -> None:
    """A run that is `live` keeps its open segments."""
    cutoff = time.time() - days * 86400
    for run in (path.parent for path in archive.glob(f"*/{format.RUN_FILE}")):
        try:
            _expire_run(run, cutoff, run in live)
        except OSError as error:
            _log.warning("cannot apply the retention to %s: %s", run, error)


def _expire_run(run: Path, cutoff: float, is_live: bool) -> None:
    if run.is_symlink():
        return
    nodes = run / format.NODES
    folders = [
        it
        for it in (*nodes.glob("*/*/*/"), *nodes.glob("*/*/"))
        if it.resolve().is_relative_to(run.resolve())
    ]
    segments = [segment for folder in folders for segment in format.segments_in(folder)]
    records = [
        *(run / format.ATTEMPTS).glob("[0-9]*.json"),
        *nodes.glob(f"*/{format.STATE_PREFIX}*"),
        run / format.RUN_FILE,
    ]
    # Another daemon may be serving it.
    is_over = not is_live and all(
        it.stat().st_mtime < cutoff for it in (*records, *(each.path for each in segments))
    )
    expired = [
        it.path
        for it in segments
        if is_over or (it.first_step is not None and it.path.stat().st_mtime < cutoff)
    ]
    for path in (*expired, *(records if is_over else ())):
        path.unlink(missing_ok=True)
    if expired:
        _log.info("%s: deleted %d files past the retention", run.name, len(expired))
    for folder in (*folders, *nodes.glob("*/"), nodes, run / format.ATTEMPTS, run) if is_over else ():
        # One that holds a file of the user's stays.
        with contextlib.suppress(OSError):
            folder.rmdir()
