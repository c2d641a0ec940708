"""The daemon's loop. One thread owns all state; only scrapes and compression run beside it."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from trainvitals.protocol import frames
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.archive.runs import check_writable
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.ingest.alarm import Alerting
from trainvitals_daemon.ingest.hub import Hub
from trainvitals_daemon.ingest.listener import Listener
from trainvitals_daemon.ingest.status import Status
from trainvitals_daemon.sinks.http import HttpServer
from trainvitals_daemon.sinks.notifier import Notifier
from trainvitals_daemon.sinks.prometheus import Metrics

_POLL_SECONDS = 0.1
_SWEEP_SECONDS = 0.5
_DRAIN_SECONDS = 2
_STALLED_SECONDS = 30
_ARCHIVE_ERROR_SECONDS = 60

_log = logging.getLogger(__name__)


class Daemon:
    def __init__(self, settings: Settings, shares_stderr: bool = False) -> None:
        """Takes the endpoint, the port and the archive, or raises UserError.

        One that shares the job's standard error does not have a rank repeat its alerts there.
        """
        self.archive = Path(settings.archive).expanduser().absolute()
        self._metrics = Metrics(settings)
        self._queries: list[tuple[bytes, frames.Query]] = []
        with contextlib.ExitStack() as stack:
            self._listener = Listener(settings.endpoint)
            stack.callback(self._listener.close)
            notifier = Notifier(settings.alertmanager, settings.webhook)
            stack.callback(notifier.close)
            self._metrics.notifications = notifier.counts
            alerting = Alerting(settings, notifier, echoes=not shares_stderr)
            self._hub = Hub(self.archive, self._listener.path, self._metrics, alerting)
            self._hub.now = time.monotonic()
            http = HttpServer(settings.metrics, self._metrics, self._problem)
            stack.callback(http.close)
            check_writable(self.archive)
            self.metrics_url = http.url
            self.close = stack.pop_all().close

    def serve(self, should_stop: Callable[[], bool], finished_ticket: str = "") -> None:
        """Returns once `should_stop` is true and all that had arrived is in the archive."""
        swept_at = -_SWEEP_SECONDS
        while not should_stop():
            self._receive(_POLL_SECONDS)
            with self._surviving():
                if self._hub.now - swept_at >= _SWEEP_SECONDS:
                    swept_at = self._hub.now
                    self._hub.sweep()
                else:
                    self._hub.advance()
            self._answer()
            for route, directions in self._hub.announcements():
                self._listener.reply(route, frames.encode(directions))
        self._drain()
        self._hub.sweep(finished_ticket)
        self._hub.close()

    def status(self) -> Status:
        return Status(
            str(self.archive), self.metrics_url, self._problem(), self._metrics.rejected, self._hub.statuses()
        )

    def _receive(self, timeout_seconds: float) -> bool:
        """Whether anything came."""
        came = False
        for route, data in self._listener.receive(timeout_seconds):
            self._hub.now, came = time.monotonic(), True
            with self._surviving():
                message = frames.decode(data)
                if isinstance(message, frames.Query):
                    self._queries.append((route, message))
                elif isinstance(message, frames.Directions):
                    raise frames.FrameError("malformed", "only a daemon gives directions")
                elif directions := self._hub.receive(route, message):
                    self._listener.reply(route, frames.encode(directions))
        self._hub.now = time.monotonic()
        return came

    def _answer(self) -> None:
        queries, self._queries = self._queries, []
        for route, query in queries:
            with self._surviving():
                if query.finished_ticket:
                    self._drain()
                    self._hub.sweep(query.finished_ticket)
                status = self.status()
                try:
                    status.granted_from = self._hub.grant(query.request) if query.request else None
                except UserError as error:
                    status.refusal = str(error)
                self._listener.reply(route, msgspec.msgpack.encode(status))

    def _drain(self) -> None:
        """Takes what is queued. Other jobs may never stop sending, so it is bounded."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._receive(0.01) and time.monotonic() < deadline:
            with self._surviving():
                self._hub.advance()

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """One job's frame must never take the daemon from the others."""
        try:
            yield
        except frames.FrameError as error:
            self._hub.reject(error.reason, error)
        except Exception as error:  # noqa: BLE001
            if not self._metrics.rejected["internal_error"]:
                _log.exception("a frame could not be handled")
            self._hub.reject("internal_error", repr(error))

    def _problem(self) -> str | None:
        now = time.monotonic()
        if now - self._hub.now > _STALLED_SECONDS:
            return f"ingest has been stalled for {now - self._hub.now:.0f} s"
        failure = self._hub.archive_error
        return failure[1] if failure and now - failure[0] < _ARCHIVE_ERROR_SECONDS else None
