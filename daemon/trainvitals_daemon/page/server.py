"""`trainvitals view`: an archive's runs and their pages, on loopback."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

import msgspec

from trainvitals_daemon.archive.format import RUN_FILE
from trainvitals_daemon.archive.reader import Run, last_change, runs_in
from trainvitals_daemon.errors import UserError
from trainvitals_daemon.page.report import content, page, render
from trainvitals_daemon.source import is_log, open_source, parse_steps
from trainvitals_daemon.terminal.glance import glance_at

# With any port, since a tunnel may change it.
_OWN_HOSTS = ("127.0.0.1", "localhost", "::1")
_MOST_KEPT = 4
# Reading a long run again may take this share of the time, on a machine that may be training.
_BUSY_SHARE = 0.2


class _Made(NamedTuple):
    changed: float
    fresh_until: float
    content: dict[str, Any]


class _NotFound(UserError):
    pass


class Viewer(ThreadingHTTPServer):
    def __init__(self, path: Path, port: int) -> None:
        """`path` is an archive, one run or a log."""
        self._path = path
        self._is_single = (path / RUN_FILE).exists() or (not runs_in(path) and is_log(path))
        if not self._is_single and not path.is_dir():
            raise UserError(f"there is no archive at {path}")
        self._made: OrderedDict[tuple[str | None, ...], _Made] = OrderedDict()
        self._reading = threading.Lock()
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise UserError(
                f"cannot listen on port {port}: {error.strerror}; choose another --port"
            ) from error

    def index(self) -> str:
        rows: list[tuple[str, Any, str | None]] = []
        for name, path in sorted(self._sources().items(), key=lambda item: -last_change(item[1])):
            try:
                rows.append((name, glance_at(open_source(path)), None))
            except UserError as error:
                rows.append((name, None, str(error)))
        return render("index.html", archive=str(self._path), rows=rows)

    def content(self, names: list[str], steps: str | None) -> dict[str, Any]:
        """A name is only ever looked up in the list of runs, and never made into a path."""
        sources = self._sources()
        if not names or not sources.keys() >= set(names):
            raise _NotFound("choose one or more runs from the list")
        key, changed = (*names, steps), max(last_change(sources[name]) for name in names)
        with self._reading:
            made, start = self._made.get(key), time.monotonic()
            if made is None or (made.changed != changed and start >= made.fresh_until):
                runs: list[Run] = [open_source(sources[name]).between(*parse_steps(steps)) for name in names]
                fresh = content(runs) | {"version": str(changed)}
                made = self._made[key] = _Made(
                    changed, start + (time.monotonic() - start) / _BUSY_SHARE, fresh
                )
            self._made.move_to_end(key)
            if len(self._made) > _MOST_KEPT:
                self._made.popitem(last=False)
        return made.content

    def _sources(self) -> dict[str, Path]:
        if self._is_single:
            return {self._path.resolve().name: self._path}
        inside = self._path.resolve()
        return {path.name: path for path in runs_in(self._path) if path.resolve().is_relative_to(inside)}


class _Handler(BaseHTTPRequestHandler):
    server: Viewer

    def do_GET(self) -> None:
        try:
            host, url = urlsplit(f"//{self.headers.get('Host', '')}").hostname, urlsplit(self.path)
        except ValueError:
            self._reply(HTTPStatus.BAD_REQUEST, b"the address is malformed")
            return
        # Another site can point its own name at this machine, but it cannot make the browser send ours.
        if host not in _OWN_HOSTS:
            self._reply(HTTPStatus.FORBIDDEN, b"only localhost is served")
            return
        query = parse_qs(url.query)
        routes: dict[str, Callable[[dict[str, list[str]]], None]] = {
            "/": lambda _: self._reply(HTTPStatus.OK, self.server.index().encode(), "text/html"),
            "/report": self._report,
            "/content": self._newer_content,
        }
        try:
            if url.path not in routes:
                raise _NotFound("there is no such page")
            routes[url.path](query)
        except UserError as error:
            status = HTTPStatus.NOT_FOUND if isinstance(error, _NotFound) else HTTPStatus.UNPROCESSABLE_ENTITY
            self._reply(status, str(error).encode(errors="replace"))

    def log_message(self, format: str, *args: Any) -> None:
        """A live page asks every few seconds, which is not worth a line."""

    def _content(self, query: dict[str, list[str]]) -> dict[str, Any]:
        return self.server.content(list(dict.fromkeys(query.get("run", []))), query.get("steps", [None])[0])

    def _report(self, query: dict[str, list[str]]) -> None:
        self._reply(HTTPStatus.OK, page(self._content(query), live=True).encode(), "text/html")

    def _newer_content(self, query: dict[str, list[str]]) -> None:
        latest = self._content(query)
        is_known = [latest["version"]] == query.get("version")
        self._reply(HTTPStatus.OK, msgspec.json.encode(None if is_known else latest), "application/json")

    def _reply(self, status: HTTPStatus, body: bytes, kind: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("X-Frame-Options", "DENY")
        try:
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:
            self.close_connection = True
