"""Readiness and watchdog messages, as in sd_notify(3)."""

import logging
import math
import os
import socket
import time
from collections.abc import Mapping

# So that a message or two can be late.
_FEEDS_PER_TIMEOUT = 4

_log = logging.getLogger(__name__)


class Supervisor:
    """Says nothing where systemd has not asked for it, and never blocks or raises."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        address = environment.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        timeout = environment.get("WATCHDOG_USEC", "")
        is_watched = timeout.isdecimal() and environment.get("WATCHDOG_PID") in (None, str(os.getpid()))
        self._feed_seconds = int(timeout) / 1e6 / _FEEDS_PER_TIMEOUT if is_watched else 0
        self._fed_at = -math.inf
        self._has_failed = False

    def feed_watchdog(self) -> None:
        now = time.monotonic()
        if self._feed_seconds and now - self._fed_at >= self._feed_seconds:
            self._fed_at = now
            self.tell("WATCHDOG=1")

    def tell(self, state: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            if not self._has_failed:
                _log.warning("cannot tell systemd %s: %s", state, error.strerror or error)
            self._has_failed = True
