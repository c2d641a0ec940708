"""A root and its nodes as real daemons on loopback, each node behind a link that can be cut."""

import contextlib
import select
import socket
import threading

from tests.support.processes import DaemonProcess, free_port


class Cable:
    def __init__(self, port):
        self._port, self._server = port, socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._server.getsockname()[1]}"
        self.is_cut = False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.is_cut = True
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(self._server.accept()[0],), daemon=True).start()

    def _carry(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as far:
            while not self.is_cut:
                for end in select.select([near, far], [], [], 0.05)[0]:
                    if not (data := end.recv(1 << 16)) or self.is_cut:
                        return
                    (far if end is near else near).sendall(data)


class Cluster(contextlib.AbstractContextManager):
    def __init__(self, folder, nodes=2, **variables):
        self._folder, self._variables, port = folder, variables, free_port()
        self.listen = f"tcp://127.0.0.1:{port}"
        self.cables = [Cable(port) for _ in range(nodes)]
        self.daemons = {}
        for name in ("root", *range(nodes)):
            self.start(name)

    @property
    def root(self):
        return self.daemons["root"]

    def start(self, name, **variables):
        """The root, or a node by number."""
        folder = self._folder / str(name)
        folder.mkdir(exist_ok=True)
        flags = ["--listen", self.listen] if name == "root" else ["--upstream", self.cables[name].address]
        self.daemons[name] = DaemonProcess(folder, flags=flags, **self._variables | variables)
        return self.daemons[name]

    def finished(self):
        """The root's attempts, once it has some and they are all over."""
        attempts = self.root.status().attempts
        return all(attempt.finished for attempt in attempts) and attempts

    def __exit__(self, *_):
        for daemon in self.daemons.values():
            daemon.kill()
        for cable in self.cables:
            cable.close()
