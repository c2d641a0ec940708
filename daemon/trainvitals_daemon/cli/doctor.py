"""`trainvitals doctor`: checks each link between a training script and the archive."""

import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TypeAlias

from rich.console import Console

from trainvitals.protocol import endpoint, settings
from trainvitals.protocol.ring import rings_beside
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.ingest.status import AttemptStatus, Status, daemons

_Line: TypeAlias = tuple[Literal["ok", "note", "FAIL"], str]
_STYLES = {"ok": "green", "note": "yellow", "FAIL": "bold red"}
_MAX_FINISHED = 5


def examine(loaded: Settings) -> bool:
    """Prints a line per check. False if one failed."""
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    healthy = True
    for verdict, text in (*_trainer_side(loaded), *_daemon_side(loaded)):
        console.print(f"{verdict:5}", style=_STYLES[verdict], end="")
        console.print(text)
        healthy &= verdict != "FAIL"
    return healthy


def _trainer_side(loaded: Settings) -> Iterator[_Line]:
    yield "ok", f"settings: interval {loaded.interval}, signals {', '.join(loaded.signals)}"
    if settings.switch():
        yield "ok", "TRAINVITALS is on"
    else:
        yield "note", "TRAINVITALS is not on here. Set TRAINVITALS=1 for the job, or use `trainvitals run`."
    check = [sys.executable, "-c", "import sys; sys.exit('trainvitals.startup' not in sys.modules)"]
    if subprocess.run(check, env={**os.environ, settings.SWITCH: "1"}, capture_output=True).returncode:
        yield (
            "FAIL",
            f"{sys.executable} skips trainvitals.pth. Install with pip, not by PYTHONPATH or --target.",
        )
    else:
        yield "ok", f"{sys.executable} starts the probe; the job must use this Python"
    if version := _version("torch"):
        yield "ok", f"torch {version}"
        if not _version("numba"):
            yield "note", "without Numba, tensors on the CPU take the slower portable path: pip install numba"
    else:
        yield (
            "note",
            "torch is not installed here, which suits a daemon. A trainer needs it: pip install torch",
        )


def _daemon_side(loaded: Settings) -> Iterator[_Line]:
    answers = daemons(loaded.endpoint, loaded.keys)
    for address, status in answers.items():
        yield from _daemon(address, status)
    if not answers:
        yield "FAIL", f"no daemon answers on {loaded.endpoint}. Start one with `trainvitals daemon`."
        socket = endpoint.socket_path(loaded.endpoint)
        for barred in filter(_is_barred, {socket or endpoint.SYSTEM_SOCKET, endpoint.SYSTEM_SOCKET}):
            yield (
                "note",
                f"this user may not use {barred}. For a shared daemon, join its group and log in again.",
            )
        if socket and (rings := rings_beside(socket)):
            yield "note", f"rings there hold steps that a daemon would pick up: {len(rings)}"


def _is_barred(socket: Path) -> bool:
    if os.access(socket, os.F_OK):
        return not os.access(socket, os.W_OK)
    return os.access(socket.parent, os.F_OK) and not os.access(socket.parent, os.X_OK)


def _daemon(address: str, status: Status) -> Iterator[_Line]:
    yield "ok", f"daemon on {address}: archive {status.archive}, metrics {status.metrics}"
    if status.problem:
        yield "FAIL", status.problem
    for reason, count in status.rejected.items():
        if count:
            advice = "; give trainer and daemon the same release" if reason == "unknown_version" else ""
            yield "note", f"it dropped {count} frames as {reason}{advice}"
    if not status.attempts:
        yield "note", "no rank has reported yet. A process reports when its first optimizer step ends."
    finished = [attempt for attempt in status.attempts if attempt.finished][-_MAX_FINISHED:]
    for attempt in finished + [attempt for attempt in status.attempts if not attempt.finished]:
        yield from _attempt(attempt)


def _attempt(attempt: AttemptStatus) -> Iterator[_Line]:
    state = (
        "finished" if attempt.finished else f"{len(attempt.live_ranks)} of {attempt.world_size} ranks here"
    )
    yield "ok", f"{attempt.run}, attempt {attempt.attempt}: {attempt.steps} steps, {state}"
    for rank in attempt.live_ranks:
        where = (
            "on the socket alone"
            if rank.step is None
            else f"at step {rank.step}, host in phase '{rank.phase}'"
        )
        yield "ok", f"  rank {rank.rank} {where}"
    yield from (("note", f"  open: {incident}") for incident in attempt.open_incidents)
    if attempt.frames_lost:
        yield "note", f"  {attempt.frames_lost} frames were lost"
    yield from (("note", f"  {note}") for note in attempt.notes)


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)
