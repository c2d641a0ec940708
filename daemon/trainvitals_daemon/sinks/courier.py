"""Posts JSON to one receiver from a thread of its own, so that a slow one holds up nobody."""

import base64
import logging
import threading
from collections import deque
from collections.abc import Sequence
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, get_args
from urllib.parse import unquote_to_bytes, urlsplit

from trainvitals_daemon.errors import UserError

if TYPE_CHECKING:
    from requests import PreparedRequest

Outcome: TypeAlias = Literal["delivered", "failed", "dropped"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
_WORTH_RETRYING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

_log = logging.getLogger(__name__)


class Limits(NamedTuple):
    queued: int = 256
    request_seconds: float = 10.0
    retry_seconds: Sequence[float] = (1.0, 4.0, 15.0, 60.0)
    # Alertmanager resolves an alert that it has not heard of for five minutes.
    repeat_seconds: float = 60.0
    # By default it waits 30 s before it notifies, and says nothing of an alert that is over by then.
    firing_seconds: float = 40.0
    close_seconds: float = 3.0


class _Failure(NamedTuple):
    reason: str
    may_pass: bool


class Courier:
    def __init__(self, label: str, url: str, limits: Limits, token: str = "") -> None:
        """Messages name the receiver by `label`, since a URL can be a secret."""
        self.counts = dict.fromkeys(OUTCOMES, 0)
        self._label, self._url, self._limits = label, url, limits
        self._authorization = authorization_in(label, url) or (token and f"Bearer {token}")
        # The first is being posted.
        self._queue: deque[Any] = deque()
        self._standing: Any = None
        self._closing = self._failing = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name=label, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, body: Any, standing: Any = None) -> None:
        """`standing` is posted whenever nothing else has been for a while, until the next call."""
        with self._changed:
            self._standing = standing
            self._queue.append(body)
            if len(self._queue) > self._limits.queued + 1:
                del self._queue[1]
                self.counts["dropped"] += 1
            self._changed.notify()

    def hurry(self) -> None:
        """What is left gets one more try, without pauses."""
        with self._changed:
            self._closing = True
            self._changed.notify()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)
        with self._changed:
            if self._queue:
                _log.warning("%s: gave up on %d notifications", self._label, len(self._queue))
            self.counts["dropped"] += len(self._queue)
            self._queue.clear()

    def _work(self) -> None:
        while (body := self._next()) is not None:
            failure = self._deliver(body)
            with self._changed:
                if not self._queue:
                    return
                self._queue.popleft()
                self.counts["failed" if failure else "delivered"] += 1
            if failure and not self._failing:
                _log.warning("%s: a notification was not delivered: %s", self._label, failure.reason)
            self._failing = failure is not None

    def _next(self) -> Any:
        with self._changed:
            while not self._changed.wait_for(
                lambda: self._queue or self._closing, self._limits.repeat_seconds
            ):
                if self._standing:
                    self._queue.append(self._standing)
            return self._queue[0] if self._queue else None

    def _deliver(self, body: Any) -> _Failure | None:
        for pause in self._limits.retry_seconds:
            is_last_try = self._closing
            failure = self._post(body)
            if failure is None or not failure.may_pass or is_last_try:
                return failure
            with self._changed:
                if self._changed.wait_for(lambda: self._closing, pause):
                    break
        return self._post(body)

    def _authorize(self, request: "PreparedRequest") -> "PreparedRequest":
        """Left to requests, a .netrc entry would override the header."""
        request.headers["Authorization"] = self._authorization
        return request

    def _post(self, body: Any) -> _Failure | None:
        import requests

        # It logs the URL's path.
        logging.getLogger("urllib3").setLevel(logging.CRITICAL)
        try:
            # The answer's body is never read, and a redirect would take the incident somewhere else.
            with requests.post(
                self._url,
                json=body,
                auth=self._authorize if self._authorization else None,
                timeout=self._limits.request_seconds,
                allow_redirects=False,
                stream=True,
            ) as response:
                status = response.status_code
        except (OSError, ValueError) as error:
            # Its text holds the URL.
            return _Failure(type(error).__name__, may_pass=True)
        if status < HTTPStatus.MULTIPLE_CHOICES:
            return None
        return _Failure(
            f"HTTP {status}", status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _WORTH_RETRYING
        )


def authorization_in(label: str, url: str) -> str:
    """The header for the URL's login, if it has one. Raises UserError for a malformed URL."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError(f"{label} is not an http:// or https:// URL")
    if parts.username is None:
        return ""
    login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return f"Basic {base64.b64encode(login).decode()}"
