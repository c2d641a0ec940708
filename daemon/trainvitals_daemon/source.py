"""A SOURCE, as every reading command takes it: a run folder or another trainer's log."""

import logging
from pathlib import Path

from trainvitals_daemon.archive.format import RUN_FILE
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.importers.registry import holds_log, read_log

_log = logging.getLogger(__name__)


def open_source(path: Path, all_attempts: bool = False) -> Run:
    """Whatever an importer left out or assumed is logged as a warning, which goes to standard error."""
    is_log = path.exists() and not (path.is_dir() and ((path / RUN_FILE).exists() or not holds_log(path)))
    if not is_log:
        return Run(path, all_attempts)
    log = read_log(path, all_attempts)
    for note in log.notes:
        _log.warning("%s", note)
    return log
