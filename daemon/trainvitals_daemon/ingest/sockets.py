"""Opens all that a daemon listens on or connects to, and waits on them together."""

import contextlib
from pathlib import Path

import zmq

from trainvitals.protocol.settings import Settings
from trainvitals_daemon.fanin.store import Store
from trainvitals_daemon.fanin.uplink import Uplink
from trainvitals_daemon.ingest.access import AllowList
from trainvitals_daemon.ingest.listener import Listener


class Sockets:
    def __init__(self, settings: Settings, stack: contextlib.ExitStack) -> None:
        """Raises UserError. `stack` closes them."""
        self._context = stack.enter_context(zmq.Context())
        self._poller = zmq.Poller()
        self.allowed = AllowList(Path(settings.keys).expanduser())
        if settings.keys and (settings.listen or settings.endpoint.startswith("tcp://")):
            from zmq.auth.thread import ThreadAuthenticator

            # CURVE alone would admit anyone who has the root's public key.
            authenticator = ThreadAuthenticator(self._context)
            authenticator.configure_curve_callback(credentials_provider=self.allowed)
            authenticator.start()
            stack.callback(authenticator.stop)
        self.ranks = self._listen(settings.endpoint, settings, stack)
        self.nodes = self._listen(settings.listen, settings, stack) if settings.listen else None

    def connect(self, settings: Settings, backlog: Store, stack: contextlib.ExitStack) -> Uplink:
        uplink = Uplink(settings, self._context, backlog)
        stack.callback(uplink.socket.close)
        self._poller.register(uplink.socket, zmq.POLLIN)
        return uplink

    def wait(self, seconds: float) -> None:
        self._poller.poll(int(seconds * 1000))

    def _listen(self, address: str, settings: Settings, stack: contextlib.ExitStack) -> Listener:
        listener = Listener(address, settings, self._context, self.allowed)
        stack.callback(listener.close)
        self._poller.register(listener.socket, zmq.POLLIN)
        return listener
