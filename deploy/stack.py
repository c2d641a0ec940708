"""`make stack`: a daemon, Prometheus, Alertmanager and Grafana on loopback, from the files that ship."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from trainvitals_daemon.text import printable

ROOT = Path(__file__).parents[1]
# Debian's packages, as the Makefile unpacks them.
UNPACKED = ROOT / ".venv/servers"
_TEMPLATES, _RELATIVE_TEMPLATES = b"/usr/share/prometheus/alertmanager", b"usr//share/prometheus/alertmanager"
_TRAINVITALS = (sys.executable, "-m", "trainvitals_daemon")
_START_SECONDS = 120


class Stack(contextlib.ExitStack):
    """Each method starts a server and returns its HOST:PORT once it listens. Leaving stops them all."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._config = Path(shutil.copytree(ROOT / "deploy/prometheus", folder / "config"))
        self.endpoint = f"ipc://{folder}/daemon.sock"

    def daemon(self, port: int = 0) -> str:
        address = _address(port)
        flags = (f"--endpoint={self.endpoint}", f"--metrics={address}", f"--archive={self._folder}/vitals")
        return self._start("daemon", address, (*_TRAINVITALS, "daemon", *flags))

    def pager(self) -> str:
        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Pager))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)
        return f"127.0.0.1:{server.server_port}"

    def alertmanager(self, pager: str, port: int = 0) -> str:
        program = relocated_alertmanager(self._folder)
        config, address = self._edited("alertmanager.yml", "127.0.0.1:5001", pager), _address(port)
        flags = (f"--storage.path={self._folder}/silences", "--cluster.listen-address=")
        return self._start("alertmanager", address, (program, *_flags(config, address), *flags))

    def prometheus(self, daemons: Iterable[str], alertmanagers: Iterable[str] = (), port: int = 0) -> str:
        for name, targets in (("daemons", daemons), ("alertmanagers", alertmanagers)):
            (self._config / f"targets/{name}.yml").write_text(json.dumps([{"targets": list(targets)}]))
        # The demo is over in seconds.
        config, address = self._edited("prometheus.yml", "interval: 15s", "interval: 1s"), _address(port)
        program, storage = UNPACKED / "usr/bin/prometheus", f"--storage.tsdb.path={self._folder}/tsdb"
        return self._start("prometheus", address, (program, *_flags(config, address), storage))

    def grafana(self, program: str, prometheus: str, port: int = 0) -> str:
        provisioning = Path(shutil.copytree(ROOT / "grafana/provisioning", self._folder / "provisioning"))
        source = provisioning / "datasources/trainvitals.yml"
        source.write_text(source.read_text().replace("timeInterval: 15s", "timeInterval: 1s"))
        address, beside = _address(port), Path(program).resolve().parents[1]
        home = beside if (beside / "conf/defaults.ini").exists() else "/usr/share/grafana"
        variables = {
            "GF_SERVER_HTTP_ADDR": "127.0.0.1",
            "GF_SERVER_HTTP_PORT": address.partition(":")[2],
            "GF_PATHS_PROVISIONING": str(provisioning),
            **{f"GF_PATHS_{kind}": f"{self._folder}/grafana/{kind}" for kind in ("DATA", "LOGS", "PLUGINS")},
            "GF_AUTH_ANONYMOUS_ENABLED": "true",
            "GF_ANALYTICS_REPORTING_ENABLED": "false",
            "PROMETHEUS_URL": f"http://{prometheus}",
            "DASHBOARDS_DIR": str(ROOT / "grafana/dashboards"),
        }
        command = (program, "server", f"--homepath={os.environ.get('GF_PATHS_HOME', home)}")
        return self._start("grafana", address, command, variables)

    def _edited(self, name: str, old: str, new: str) -> Path:
        path = self._config / name
        path.write_text(path.read_text().replace(old, new))
        return path

    def _start(
        self, name: str, address: str, command: Sequence[str | Path], variables: Mapping[str, str] = {}
    ) -> str:
        log = self._folder / f"{name}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                command, cwd=UNPACKED, env={**os.environ, **variables}, stdout=output, stderr=output
            )
        self.enter_context(process)
        self.callback(process.terminate)
        deadline, port = time.monotonic() + _START_SECONDS, int(address.partition(":")[2])
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return address
            time.sleep(0.05)
        raise SystemExit(f"{name} did not start:\n{log.read_text()[-2000:]}")


class _Pager(BaseHTTPRequestHandler):
    """Prints what Alertmanager would have sent to people."""

    def do_POST(self) -> None:
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        for alert in message["alerts"]:
            notes = alert["annotations"]
            line = f"{message['receiver']}: {alert['status']}: {notes['summary']} ({notes['runbook_url']})"
            print(printable(line), flush=True)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_arguments: object) -> None:
        pass


def relocated_alertmanager(folder: Path) -> Path:
    """Debian's build has its templates' path compiled in. This copy finds them when run in `UNPACKED`."""
    original, copy = UNPACKED / "usr/bin/prometheus-alertmanager", folder / "prometheus-alertmanager"
    copy.write_bytes(original.read_bytes().replace(_TEMPLATES, _RELATIVE_TEMPLATES))
    copy.chmod(0o700)
    return copy


def _flags(config: Path, address: str) -> tuple[str, str]:
    return f"--config.file={config}", f"--web.listen-address={address}"


def _address(port: int) -> str:
    """That port, or a free one if it is taken or 0."""
    try:
        with socket.create_server(("127.0.0.1", port)) as server:
            return f"127.0.0.1:{server.getsockname()[1]}"
    except OSError:
        if not port:
            raise
        return _address(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--any-ports", action="store_true", help="free ports rather than the usual ones")
    ports = (0, 0, 0, 0) if parser.parse_args().any_ports else (9877, 9093, 9090, 3000)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="stack") as name, Stack(Path(name)) as stack:
        daemon, alertmanager = stack.daemon(ports[0]), stack.alertmanager(stack.pager(), ports[1])
        prometheus = stack.prometheus([daemon], [alertmanager], ports[2])
        print(f"Daemon        http://{daemon}/metrics\nPrometheus    http://{prometheus}/alerts")
        print(f"Alertmanager  http://{alertmanager}")
        if program := shutil.which("grafana"):
            print(
                f"Grafana       http://{stack.grafana(program, prometheus, ports[3])}/d/trainvitals-overview"
            )
        else:
            print("Grafana       not started: there is no `grafana` on PATH")
        sys.stdout.flush()
        with subprocess.Popen(
            (*_TRAINVITALS, "demo"), env={**os.environ, "TRAINVITALS_ENDPOINT": stack.endpoint}
        ) as demo:
            try:
                demo.wait()
            finally:
                demo.terminate()
        print(f"\nFeed it your own job: TRAINVITALS=1 TRAINVITALS_ENDPOINT={stack.endpoint} python train.py")
        print("Ctrl-C stops the servers and deletes their data and the archive.", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
