"""The daemon's loop. One thread owns all state; only scrapes, deliveries and compression run beside it."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from trainvitals.protocol import frames
from trainvitals.protocol.frames import FrameError, Query
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.archive import retention
from trainvitals_daemon.archive.runs import check_writable
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.fanin import messages
from trainvitals_daemon.fanin.downlink import Downlink
from trainvitals_daemon.fanin.store import Store
from trainvitals_daemon.ingest.access import is_privileged, may_act_for
from trainvitals_daemon.ingest.attempts import Attempts
from trainvitals_daemon.ingest.hub import Hub
from trainvitals_daemon.ingest.listener import Listener, Received
from trainvitals_daemon.ingest.services import Services
from trainvitals_daemon.ingest.sockets import Sockets
from trainvitals_daemon.ingest.status import Status, alerting_digests
from trainvitals_daemon.sinks.http import HttpServer
from trainvitals_daemon.sinks.notifier import Notifier
from trainvitals_daemon.sinks.prometheus import Metrics

_POLL_SECONDS = 0.1
_SWEEP_SECONDS = 0.5
_DRAIN_SECONDS = 2
# At the end: for the root to take more backlog, and under `run` for the other nodes to finish.
_FLUSH_SECONDS, _OTHER_NODES_SECONDS = 5, 30
_RETENTION_SECONDS = 3600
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
        self._queries: list[tuple[Listener, Received, Query]] = []
        self._now = time.monotonic()
        self._swept_at = self._expired_at = -math.inf
        with contextlib.ExitStack() as stack:
            self._sockets = Sockets(settings, stack)
            notifier = Notifier.of(settings)
            stack.callback(notifier.close)
            self._metrics.notifications = notifier.counts
            self._services = Services(
                settings, self.archive, self._metrics, notifier, echoes=not shares_stderr
            )
            http = HttpServer(settings.metrics, self._metrics, self._problem)
            stack.callback(http.close)
            check_writable(self.archive)
            self._store = self._open_store(settings, stack)
            self._attempts = Attempts(self._services)
            self._hub = Hub(self._sockets.ranks.path, self._attempts, self._services)
            self._downlink = Downlink(self._attempts)
            self.metrics_url = http.url
            self.close = stack.pop_all().close

    def serve(self, should_stop: Callable[[], bool], finished_ticket: str = "") -> None:
        """Returns once `should_stop` is true and all that had arrived is in the archive."""
        # Launches that came and went without a daemon get their attempts before one that is sending now.
        self._sweep()
        while not should_stop():
            self._turn()
        self._drain()
        self._sweep(finished_ticket, None)
        if finished_ticket and self._sockets.nodes:
            self._go_on_while(
                lambda: any(it.ticket == finished_ticket for it in self._attempts), _OTHER_NODES_SECONDS
            )
        for attempt in self._attempts:
            with self._surviving():
                attempt.finish(self._now, is_over=False)
        # The nodes are owed receipts for what came last.
        with self._surviving():
            self._tell()
        self._hub.close()
        self._flush_backlog(is_over=bool(finished_ticket))
        self._services.housekeeper.shutdown()

    def status(self, uid: int | None = None) -> Status:
        uplink, attempts = self._services.uplink, self._attempts.statuses(uid, self._now)
        problem = self._problem() or (uplink.problem(self._now) if uplink else None)
        settings = self._services.settings
        return Status(
            *(str(self.archive), self.metrics_url, problem, self._metrics.rejected, attempts),
            role="node" if settings.upstream else "root" if settings.listen else "alone",
            alerting=alerting_digests(settings) if is_privileged(uid) else {},
        )

    def _open_store(self, settings: Settings, stack: contextlib.ExitStack) -> Store | None:
        if not (purpose := settings.upstream or settings.listen):
            return None
        store = stack.enter_context(
            contextlib.closing(Store(self.archive, purpose, settings.backlog_megabytes << 20))
        )
        if settings.upstream:
            self._services.uplink = self._sockets.connect(settings, store, stack)
        else:
            self._services.shelves = store
        return store

    def _turn(self) -> None:
        self._receive(_POLL_SECONDS)
        if self._now - self._swept_at >= _SWEEP_SECONDS:
            self._sweep()
        else:
            self._advance()
        self._answer()
        with self._surviving():
            self._tell()

    def _receive(self, timeout_seconds: float) -> bool:
        """Whether anything came."""
        self._sockets.wait(timeout_seconds)
        came = False
        for listener, take in (
            (self._sockets.ranks, self._from_rank),
            (self._sockets.nodes, self._from_node),
        ):
            for received in listener.receive() if listener else ():
                self._now, came = time.monotonic(), True
                with self._surviving():
                    if query := take(received):
                        self._queries.append((listener or self._sockets.ranks, received, query))
        self._now = time.monotonic()
        return came

    def _from_rank(self, received: Received) -> Query | None:
        message = frames.decode(received.data)
        if isinstance(message, Query):
            return message
        if directions := self._hub.receive(received.route, message, received.uid, self._now):
            self._sockets.ranks.reply(received.route, frames.encode(directions))
        return None

    def _from_node(self, received: Received) -> Query | None:
        message = messages.decode_upward(received.data)
        if isinstance(message, Query):
            return message
        if not is_privileged(received.uid):
            raise FrameError("forbidden", "without keys, only this user's daemons may forward to this one")
        self._downlink.receive(received.route, message, self._now)
        return None

    def _advance(self) -> None:
        for attempt in self._attempts:
            with self._surviving():
                attempt.advance(self._now)

    def _sweep(self, ticket: str = "", uid: int | None = None) -> None:
        """The ranks here that hold `ticket` are known to have exited."""
        now = self._swept_at = self._now
        with self._surviving():
            self._hub.sweep(now, [])
        finished = [it for it in self._attempts if it.ticket == ticket != "" and may_act_for(uid, it.owner)]
        if finished:
            with self._surviving():
                self._hub.sweep(now, finished)
        for attempt in self._attempts:
            with self._surviving():
                if attempt.sweep(now, force=attempt in finished and self._sockets.nodes is None):
                    self._attempts.finish(attempt, now)
                    self._hub.release(attempt)
                    self._downlink.tell_of(attempt)
        with self._surviving():
            self._keep_house(now)

    def _keep_house(self, now: float) -> None:
        metrics, services = self._metrics, self._services
        metrics.drop_finished(now)
        metrics.rejected["unknown_key"] = self._sockets.allowed.refused
        if self._store:
            metrics.links |= {"backlog_bytes": self._store.bytes, "backlog_dropped": self._store.dropped}
        if self._sockets.nodes:
            self._downlink.sweep(now)
            metrics.links["nodes_connected"] = self._downlink.connected(now)
        if services.uplink:
            services.uplink.beat([it.roster.roll(now) for it in self._attempts if it.roster.members], now)
            metrics.links["upstream_connected"] = services.uplink.is_connected(now)
        if services.settings.retention_days and now - self._expired_at >= _RETENTION_SECONDS:
            self._expired_at, live = (
                now,
                {it.assignment.folder for it in self._attempts if it.assignment.folder},
            )
            services.housekeeper.submit(
                retention.expire, self.archive, services.settings.retention_days, live
            )

    def _tell(self) -> None:
        """News goes out at once, since a rank in a long step would otherwise hear a step later."""
        uplink, nodes = self._services.uplink, self._sockets.nodes
        for guidance in uplink.exchange(self._now) if uplink else ():
            if attempt := self._attempts.of_process(guidance.process):
                attempt.steering.follow(guidance.changes, guidance.incidents, guidance.lines)
        for attempt in self._attempts:
            if attempt.steering.take_news():
                self._downlink.tell_of(attempt)
                for route, directions in self._hub.announcements(attempt):
                    self._sockets.ranks.reply(route, frames.encode(directions))
        for route, receipt in self._downlink.receipts():
            assert nodes is not None
            nodes.reply(route, frames.encode(receipt))

    def _answer(self) -> None:
        queries, self._queries = self._queries, []
        for listener, (route, _, uid), query in queries:
            with self._surviving():
                if query.finished_ticket:
                    self._drain()
                    self._sweep(query.finished_ticket, uid)
                status = self.status(uid)
                try:
                    status.granted_from = self._attempts.grant(query.request, uid) if query.request else None
                except UserError as error:
                    status.refusal = str(error)
                listener.reply(route, msgspec.msgpack.encode(status))

    def _drain(self) -> None:
        """Takes what is queued. Other jobs may never stop sending, so it is bounded."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._receive(0.01) and time.monotonic() < deadline:
            self._advance()

    def _go_on_while(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while condition() and time.monotonic() < deadline:
            self._turn()

    def _flush_backlog(self, is_over: bool) -> None:
        """What the root still holds of a job that `is_over` would go to the next job's root too."""
        if (uplink := self._services.uplink) is None:
            return
        moved_at = time.monotonic()
        while uplink.backlog.index and (is_over or uplink.has_undelivered()):
            received = uplink.received
            with self._surviving():
                list(uplink.exchange(time.monotonic()))
            if uplink.received > received:
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at > _FLUSH_SECONDS:
                break
            time.sleep(0.01)
        if uplink.has_undelivered():
            _log.warning(
                "the root lacks some steps. A daemon with this --archive and --upstream will send them."
            )

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        """One job's frame must never take the daemon from the others."""
        try:
            yield
        except FrameError as error:
            self._services.reject(error.reason, error)
        except Exception as error:  # noqa: BLE001
            if not self._metrics.rejected["internal_error"]:
                _log.exception("a frame could not be handled")
            self._services.reject("internal_error", repr(error))

    def _problem(self) -> str | None:
        now = time.monotonic()
        if now - self._now > _STALLED_SECONDS:
            return f"ingest has been stalled for {now - self._now:.0f} s"
        failure = self._services.archive_error
        return failure[1] if failure and now - failure[0] < _ARCHIVE_ERROR_SECONDS else None
