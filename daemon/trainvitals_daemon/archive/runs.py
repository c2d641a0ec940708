"""Gives each launch its run folder and attempt number. Daemons that share the folder agree through it."""

import contextlib
import hashlib
import re
import socket
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from trainvitals.protocol.frames import Identity
from trainvitals_daemon.archive import format
from trainvitals_daemon.archive.format import AttemptFile
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.ingest.access import may_act_for
from trainvitals_daemon.text import printable

_UNSAFE = re.compile(r"^[.-]|[^\w.-]")


class Assignment(NamedTuple):
    run: str
    # None if the run could not be given one.
    folder: Path | None
    record: AttemptFile
    # Some daemon has archived part of it before.
    resumed: bool


def check_writable(archive: Path) -> None:
    try:
        archive.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=archive).close()
    except OSError as error:
        raise UserError(f"cannot write the archive to {archive}: {error.strerror}") from error


def folder_name(run: str) -> str:
    """One harmless path component. Names that had to be changed stay distinct."""
    safe = _UNSAFE.sub("_", run).encode()[:200].decode(errors="ignore")
    return safe if safe == run != "" else f"{safe}-{hashlib.sha256(run.encode()).hexdigest()[:8]}"


def same_attempt(record: AttemptFile, identity: Identity) -> bool:
    return _same_launch(record, identity) and record.rollbacks == identity.rollbacks


def _same_launch(record: AttemptFile, identity: Identity) -> bool:
    """Every rank of a launch has started before any of them ends a step. A relaunch has not."""
    return (
        record.launch == identity.launch
        and identity.started <= record.joined
        and record.started <= identity.joined
    )


def new_record(identity: Identity, attempt: int) -> AttemptFile:
    facts = (identity.launch, identity.rollbacks, identity.world_size, identity.step_source)
    return AttemptFile(attempt, *facts, identity.started, identity.joined, identity.numbered_from)


def assign(archive: Path, identity: Identity, fresh: bool) -> Assignment:
    """With `fresh`, never joins an earlier attempt. Raises OSError or UserError."""
    run = printable(identity.run) if identity.named else _invent_name(archive, identity, fresh)
    while not _claim(folder := archive / folder_name(run), run, identity.uid):
        run = name_for(run, identity.uid)
    number = 0
    while True:
        records = format.read_attempts(folder)
        for record in () if fresh else records:
            if same_attempt(record, identity):
                return Assignment(run, folder, record, resumed=True)
        number = max([number, *(record.attempt for record in records)]) + 1
        record = new_record(identity, number)
        if _publish(_attempt_path(folder, record), record):
            return Assignment(run, folder, record, resumed=False)


def name_for(run: str, uid: int) -> str:
    """For a user whose run has a name that another's has."""
    return f"{run}-uid{uid}"


def node_folder(assignment: Assignment, forwards_from: str | None) -> Path | None:
    mark = format.forwarder_mark(forwards_from) if forwards_from else ""
    return assignment.folder and assignment.folder / format.NODES / (folder_name(socket.gethostname()) + mark)


def _claim(folder: Path, run: str, uid: int) -> bool:
    (folder / format.ATTEMPTS).mkdir(parents=True, exist_ok=True)
    _publish(folder / format.RUN_FILE, format.RunFile(format.VERSION, run, uid))
    return may_act_for(uid, format.read_run_file(folder).owner)


def update_step_source(assignment: Assignment, identity: Identity) -> None:
    assignment.record.step_source = identity.step_source
    assignment.record.numbered_from = identity.numbered_from
    if assignment.folder is None:
        return
    path = _attempt_path(assignment.folder, assignment.record)
    draft = path.with_name(f".{path.name}")
    if _publish(draft, assignment.record):
        draft.replace(path)


def _invent_name(archive: Path, identity: Identity, fresh: bool) -> str:
    stem, mark = _UNSAFE.sub("_", identity.run)[:40], identity.launch[:4]
    for folder in () if fresh else archive.glob(f"{stem}-*-{mark}"):
        with contextlib.suppress(UserError):
            if any(_same_launch(record, identity) for record in format.read_attempts(folder)):
                return folder.name
    moment = identity.joined
    while (
        archive / (name := f"{stem}-{time.strftime('%Y%m%d-%H%M%S', time.localtime(moment))}-{mark}")
    ).exists():
        moment += 1
    return name


def _attempt_path(folder: Path, record: AttemptFile) -> Path:
    return folder / format.ATTEMPTS / f"{record.attempt:04}.json"


def _publish(path: Path, content: msgspec.Struct) -> bool:
    """False if the file exists. Gives a daemon that is just then writing it a moment to finish."""
    try:
        with path.open("xb") as file:
            file.write(msgspec.json.encode(content) + b"\n")
    except FileExistsError:
        if not path.stat().st_size:
            time.sleep(0.1)
        return False
    except OSError:
        path.unlink(missing_ok=True)
        raise
    return True
