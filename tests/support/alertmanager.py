"""A real Alertmanager, and a stand-in for whatever takes JSON posts. Both listen on loopback only."""

import contextlib
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from deploy.stack import UNPACKED, relocated_alertmanager
from tests.support.processes import eventually, free_port, get


class Receiver(ThreadingHTTPServer):
    """Answers with `statuses` and then with 200, once `answering` is set."""

    def __init__(self, statuses=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.statuses, self.bodies, self.paths, self.logins = list(statuses), [], [], []
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.paths.append(self.path)
        self.server.logins.append(self.headers["Authorization"])
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.answering.wait()
        with contextlib.suppress(OSError):
            self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    def log_message(self, *_):
        pass


class Alertmanager:
    def __init__(self, url, pager):
        self.url, self._pager = url, pager

    def firing(self):
        return json.loads(get(f"{self.url}/api/v2/alerts"))

    def notified(self, status):
        """The `firing` or `resolved` alerts that it has passed on to its own receiver."""
        return [alert for body in self._pager.bodies for alert in body["alerts"] if alert["status"] == status]

    def is_ready(self):
        with contextlib.suppress(OSError):
            return get(f"{self.url}/-/ready")
        return None


@contextlib.contextmanager
def real_alertmanager(folder, group_wait="0s"):
    address, log = f"127.0.0.1:{free_port()}", folder / "alertmanager.log"
    with Receiver() as pager, log.open("w") as output:
        route = {
            "receiver": "pager",
            "group_by": ["..."],
            "group_wait": group_wait,
            "group_interval": "200ms",
        }
        receivers = [{"name": "pager", "webhook_configs": [{"url": pager.url}]}]
        (folder / "alertmanager.yml").write_text(json.dumps({"route": route, "receivers": receivers}))
        command = [
            relocated_alertmanager(folder),
            f"--config.file={folder}/alertmanager.yml",
            f"--storage.path={folder}/alertmanager",
            f"--web.listen-address={address}",
            "--cluster.listen-address=",
        ]
        with subprocess.Popen(command, cwd=UNPACKED, stderr=output) as process:
            try:
                server = Alertmanager(f"http://{address}", pager)
                eventually(lambda: server.is_ready() or process.poll() is not None)
                assert process.poll() is None, log.read_text()
                yield server
            finally:
                process.terminate()
