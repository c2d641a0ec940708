"""`trainvitals daemon`."""

import contextlib
import gc
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING

from trainvitals.protocol.settings import Settings
from trainvitals_daemon.sinks.systemd import Supervisor

if TYPE_CHECKING:
    from trainvitals_daemon.ingest.daemon import Daemon


def start_daemon(settings: Settings, within_run: bool) -> "Daemon":
    # The node's cores belong to the trainers. Polars reads this when it is first imported.
    os.environ.setdefault("POLARS_MAX_THREADS", "1")
    from trainvitals_daemon.ingest.daemon import Daemon

    logging.basicConfig(format="trainvitals: %(message)s")
    logging.getLogger("trainvitals_daemon").setLevel(logging.WARNING if within_run else logging.INFO)
    # A full collection would otherwise walk every imported module.
    gc.freeze()
    # During a scrape, ingest waits this long for the interpreter after each read and each NumPy call.
    sys.setswitchinterval(0.0002)
    return Daemon(settings, shares_stderr=within_run)


def serve(settings: Settings) -> None:
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    supervisor = Supervisor(os.environ)

    def should_stop() -> bool:
        # Fed from the ingest loop itself, so that a loop that is stuck gets the daemon restarted.
        supervisor.feed_watchdog()
        if received:
            supervisor.tell("STOPPING=1")
        return bool(received)

    with contextlib.closing(start_daemon(settings, within_run=False)) as daemon:
        where = (settings.endpoint, daemon.metrics_url, daemon.archive)
        logging.getLogger(__name__).info("listening on %s, metrics at %s, archive in %s", *where)
        supervisor.tell("READY=1")
        daemon.serve(should_stop)
