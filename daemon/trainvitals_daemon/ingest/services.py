"""What all of a daemon's attempts share."""

import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from trainvitals.protocol.settings import Settings
from trainvitals_daemon.fanin.store import Store
from trainvitals_daemon.fanin.uplink import Uplink
from trainvitals_daemon.sinks.notifier import Notifier
from trainvitals_daemon.sinks.prometheus import Metrics
from trainvitals_daemon.text import printable

_COMPLAINT_SECONDS = 60

_log = logging.getLogger(__name__)


@dataclass
class Services:
    settings: Settings
    archive: Path
    metrics: Metrics
    notifier: Notifier
    # Whether a rank is to repeat each alert on its standard error.
    echoes: bool
    uplink: Uplink | None = None
    # On a root: for the steps that lack a node.
    shelves: Store | None = None
    # For work on closed files.
    housekeeper: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    archive_error: tuple[float, str] | None = None
    _complained_at: dict[str, float] = field(default_factory=dict)

    def reject(self, reason: str, detail: object) -> None:
        self.metrics.rejected[reason] += 1
        self.complain(reason, f"dropped a frame: {detail}")

    def archive_failed(self, error: Exception) -> None:
        self.metrics.counts["archive_errors"] += 1
        self.archive_error = time.monotonic(), f"cannot write the archive: {error}"
        self.complain("archive", self.archive_error[1])

    def complain(self, topic: str, text: str) -> None:
        if (now := time.monotonic()) - self._complained_at.get(topic, -math.inf) >= _COMPLAINT_SECONDS:
            self._complained_at[topic] = now
            _log.warning("%s", printable(text[:500]))
