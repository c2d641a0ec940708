"""Serves /metrics and /healthz."""

import socket
import threading
from collections.abc import Callable, Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from trainvitals.protocol.settings import host_and_port
from trainvitals_daemon.errors import AddressError


class _QuietHandler(WSGIRequestHandler):
    timeout = 30

    def log_message(self, *_args: Any) -> None:
        pass


class _IPv6Server(ThreadingWSGIServer):
    address_family = socket.AF_INET6


class HttpServer:
    def __init__(self, address: str, collector: Collector, problem: Callable[[], str | None]) -> None:
        """`problem` says what is wrong with the daemon, if anything."""
        registry = CollectorRegistry()
        registry.register(collector)
        self._metrics = make_wsgi_app(registry)
        self._problem = problem
        host, port = host_and_port(address)
        server = _IPv6Server if ":" in host else ThreadingWSGIServer
        try:
            self._server = make_server(host, port, self._respond, server, _QuietHandler)
        except OSError as error:
            raise AddressError(f"cannot serve metrics on {address}: {error.strerror}") from error
        self.url = f"http://{address.rpartition(':')[0]}:{self._server.server_port}/metrics"
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _respond(self, request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        if request["PATH_INFO"] == "/metrics":
            return self._metrics(request, start)  # type: ignore[no-any-return]
        if request["PATH_INFO"] != "/healthz":
            status, text = "404 Not Found", "try /metrics or /healthz"
        elif problem := self._problem():
            status, text = "503 Service Unavailable", problem
        else:
            status, text = "200 OK", "ok"
        start(status, [("Content-Type", "text/plain; charset=utf-8")])
        return [f"{text}\n".encode()]
