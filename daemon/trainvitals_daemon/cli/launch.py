"""`trainvitals run`: a command with the probe on, and a daemon for it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from trainvitals.protocol import endpoint, settings
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.cli.serve import start_daemon
from trainvitals_daemon.errors import AddressError, UserError
from trainvitals_daemon.ingest import status
from trainvitals_daemon.ingest.status import AttemptStatus

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_ANSWER_SECONDS = 2
_FLUSH_SECONDS = 60


class Outcome(NamedTuple):
    status: int
    attempts: list[AttemptStatus]


def launch(
    command: Sequence[str],
    config: Path | None,
    flags: Mapping[str, str | None],
    extra_environment: Mapping[str, str] | None = None,
) -> Outcome:
    given = settings.given(config, flags)
    loaded = settings.load(config, flags)
    ticket = os.urandom(8).hex()
    environment = {
        **os.environ,
        **(extra_environment or {}),
        settings.SWITCH: "1",
        settings.TICKET_VARIABLE: ticket,
    }
    if loaded.run:
        environment[f"{settings.PREFIX}RUN"] = loaded.run
    if loaded.keys:
        environment[f"{settings.PREFIX}KEYS"] = str(Path(loaded.keys).expanduser().absolute())
    if config is not None:
        environment[settings.CONFIG_VARIABLE] = str(config.absolute())

    running = status.ask(loaded.endpoint, _ANSWER_SECONDS, key_folder=loaded.keys)
    wants_own = running is not None and (
        any(flags.get(key) for key in ("metrics", "listen", "upstream"))
        or ("archive" in given and Path(loaded.archive).expanduser().absolute() != Path(running.archive))
    )
    if running is not None and wants_own and "endpoint" in given:
        raise UserError(
            f"the daemon on {loaded.endpoint} archives to {running.archive} and serves {running.metrics}; "
            "drop the daemon's flags, or choose another endpoint"
        )
    if running is not None and not wants_own:
        wants_own = _needs_own_alerting(running, loaded, given.keys())
    if running is not None and not wants_own:
        code = _start(command, environment, loaded).wait()
        final = status.ask(loaded.endpoint, _FLUSH_SECONDS, ticket, key_folder=loaded.keys)
    else:
        code, final = _with_own_daemon(command, environment, loaded, given.keys(), ticket)
    attempts = [attempt for attempt in final.attempts if attempt.ticket == ticket] if final else []
    return Outcome(128 - code if code < 0 else code, attempts)


def _needs_own_alerting(running: status.Status, loaded: Settings, given: Collection[str]) -> bool:
    """Says so, where settings will go unheard."""
    own = status.alerting_digests(loaded)
    unheard = [key for key in own if key in given and own[key] != running.alerting.get(key)]
    # The job must not be cut off from other nodes, a daemon that users share, or the endpoint that it names.
    may_leave = running.role == "alone" and bool(running.alerting) and "endpoint" not in given
    if unheard and not may_leave and running.role != "node":
        print(
            f"trainvitals: the daemon on {loaded.endpoint} keeps its own {', '.join(unheard)}",
            file=sys.stderr,
        )
    return bool(unheard) and may_leave


def _with_own_daemon(
    command: Sequence[str], environment: dict[str, str], loaded: Settings, given: Collection[str], ticket: str
) -> tuple[int, status.Status]:
    with contextlib.ExitStack() as stack:
        if "endpoint" not in given:
            # It ends with this command, so no other job may come to depend on it.
            folder = endpoint.private_folder() / f"run-{ticket}"
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            loaded = replace(loaded, endpoint=f"ipc://{folder}/daemon.sock")
        try:
            daemon = start_daemon(loaded, within_run=True)
        except AddressError:
            if "metrics" in given:
                raise
            daemon = start_daemon(replace(loaded, metrics="127.0.0.1:0"), within_run=True)
        stack.callback(daemon.close)
        print(f"trainvitals: metrics at {daemon.metrics_url}", file=sys.stderr)
        child = _start(command, environment, loaded)
        try:
            daemon.serve(lambda: child.poll() is not None, ticket)
        finally:
            # Whatever happens to the daemon, the job runs on.
            code = child.wait()
        return code, daemon.status()


def _start(
    command: Sequence[str], environment: dict[str, str], loaded: Settings
) -> "subprocess.Popen[bytes]":
    try:
        child = subprocess.Popen(
            command, env=environment | {f"{settings.PREFIX}ENDPOINT": loaded.endpoint}, close_fds=False
        )
    except OSError as error:
        print(f"trainvitals: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from error

    def forward(number: int, _frame: object) -> None:
        # A terminal sends its keys to the child too, and a second Ctrl-C would cut a checkpoint short.
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _in_foreground()):
            child.send_signal(number)

    for number in _FORWARDED:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, forward)
    return child


def _in_foreground() -> bool:
    try:
        with Path("/dev/tty").open("rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
