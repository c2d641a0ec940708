"""The attempts that a daemon is serving: finds the one that a rank belongs to, and retires it."""

import logging
from collections import deque
from collections.abc import Iterator

from trainvitals.protocol.frames import FrameError, Identity, Request
from trainvitals.protocol.selection import Selection
from trainvitals_daemon.archive import runs
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.ingest.access import is_privileged, may_act_for
from trainvitals_daemon.ingest.attempt import Attempt
from trainvitals_daemon.ingest.services import Services
from trainvitals_daemon.ingest.status import AttemptStatus
from trainvitals_daemon.ingest.steering import granted
from trainvitals_daemon.sinks.prometheus import RunMetrics
from trainvitals_daemon.text import printable

MAX_ATTEMPTS = 256

_log = logging.getLogger(__name__)


class Attempts:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._live: list[Attempt] = []
        self._finished: deque[tuple[int, AttemptStatus]] = deque(maxlen=64)

    def __iter__(self) -> Iterator[Attempt]:
        return iter(self._live.copy())

    def of_process(self, process: str) -> Attempt | None:
        return next((attempt for attempt in self._live if process in attempt.roster.processes), None)

    def join(self, identity: Identity, selection: Selection, process: str, now: float) -> Attempt:
        """The attempt that this rank belongs to, begun if need be. Raises FrameError past the limit."""
        launches = [attempt for attempt in self._live if attempt.is_launch_of(identity)]
        for attempt in launches:
            if attempt.roster.has_room_for(identity.rank, process):
                return attempt
        if len(self._live) >= MAX_ATTEMPTS:
            raise FrameError("over_limit", f"a daemon serves at most {MAX_ATTEMPTS} runs at once")
        services = self._services
        try:
            assignment = runs.assign(services.archive, identity, fresh=bool(launches))
        except (OSError, UserError) as error:
            services.archive_failed(error)
            # Alerts and metrics do not depend on the disk.
            name = printable(identity.run if identity.named else f"{identity.run}-{identity.launch[:4]}")
            name = name if is_privileged(identity.uid) else runs.name_for(name, identity.uid)
            assignment = runs.Assignment(name, None, runs.new_record(identity, 1), resumed=False)
        metrics = services.metrics.runs.setdefault(assignment.run, RunMetrics())
        metrics.live_attempts += 1
        self._live.append(Attempt(assignment, identity, selection, metrics, services, now))
        _log.info(
            "%s: attempt %d, world size %d", assignment.run, assignment.record.attempt, identity.world_size
        )
        return self._live[-1]

    def finish(self, attempt: Attempt, now: float) -> None:
        self._live.remove(attempt)
        attempt.metrics.live_attempts -= 1
        attempt.metrics.idle_since = now
        attempt.finish(now, is_over=True)
        self._finished.append((attempt.owner, attempt.status(now, finished=True)))
        _log.info("%s: attempt %d has ended", attempt.assignment.run, attempt.assignment.record.attempt)

    def statuses(self, uid: int | None, now: float) -> list[AttemptStatus]:
        """Those that this user may see."""
        everyone = [*self._finished, *((attempt.owner, attempt.status(now)) for attempt in self._live)]
        return [status for owner, status in everyone if may_act_for(uid, owner)]

    def grant(self, request: Request, uid: int | None) -> int:
        """The step from which the request holds. Raises UserError."""
        named = [it for it in self._live if it.assignment.run == request.run and may_act_for(uid, it.owner)]
        if not named:
            raise UserError(f"no live run is called {request.run!r}")
        first_step = named[-1].grant(request)
        _log.info("%s", granted(request, first_step))
        return first_step
