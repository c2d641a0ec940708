"""A SOURCE, as every reading command takes it: a run folder or another trainer's log."""

import logging
import os
import re
from pathlib import Path

from trainvitals_daemon.archive.format import RUN_FILE
from trainvitals_daemon.archive.reader import ALL_STEPS, Run
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.importers.log import Log
from trainvitals_daemon.importers.registry import holds_log, read_log

_log = logging.getLogger(__name__)


def open_source(path: Path, all_attempts: bool = False) -> Run:
    """Whatever an importer left out or assumed is logged as a warning, which goes to standard error."""
    if not is_log(path):
        return Run(path, all_attempts)
    log = read_log(path, all_attempts)
    for note in log.notes:
        _log.warning("%s", note)
    return log


def is_log(path: Path) -> bool:
    return path.exists() and not (path.is_dir() and ((path / RUN_FILE).exists() or not holds_log(path)))


def parse_steps(text: str | None) -> tuple[int, int]:
    """FIRST:LAST, either of which may be left out."""
    match = re.fullmatch(r"([0-9]{0,18}):([0-9]{0,18})", text or ":")
    if match is None:
        raise UserError(f"steps are given as FIRST:LAST, such as 100:200 or 5000:, and not as {text!r}")
    return int(match[1] or ALL_STEPS.start), int(match[2] or ALL_STEPS.stop)


def default_output(run: Run, name: str) -> Path:
    """A log lies among another program's files, and a shared daemon's archive is only for reading."""
    if isinstance(run, Log):
        return Path(f"{run.name}-{name}")
    return (
        run.folder / name if os.access(run.folder, os.W_OK) else Path(f"{run.folder.resolve().name}-{name}")
    )
