"""Real daemons and commands for the tests."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.ingest import status

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "trainvitals_daemon"]


def environment(**variables):
    """Free of whatever names a run or a daemon outside the test."""
    foreign = ("TRAINVITALS", "SLURM_", "KUBERNETES_", "TORCHELASTIC_")
    kept = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
    return kept | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)} | variables


def execute(*command, cwd=None, check=True, **variables):
    done = subprocess.run(
        list(map(str, command)), env=environment(**variables), cwd=cwd, capture_output=True, text=True
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def trainvitals(*arguments, **options):
    return execute(*COMMAND, *arguments, **options)


def torchrun(ranks):
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", *launcher, f"--nproc-per-node={ranks}"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.03)
    return result


class DaemonProcess:
    def __init__(
        self, folder, endpoint=None, archive=None, command=COMMAND, flags=(), user=None, **variables
    ):
        self.endpoint = endpoint or f"ipc://{folder}/d.sock"
        self.archive = archive or folder / "vitals"
        self.log = folder / f"daemon-{time.monotonic_ns()}.log"
        flags = ["--endpoint", self.endpoint, "--archive", self.archive, "--metrics", "127.0.0.1:0", *flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "daemon", *flags], env=environment(**variables), stderr=log, user=user
            )
        eventually(lambda: "listening on" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        self.url = re.search(r"http://\S+(?=/metrics)", self.log.read_text())[0]

    def status(self, finished_ticket=""):
        return status.ask(self.endpoint, 60, finished_ticket)

    def metric(self, name, **labels):
        """None if there is no such series."""
        for family in text_string_to_metric_families(get(f"{self.url}/metrics")):
            for sample in family.samples:
                if sample.name == f"trainvitals_{name}" and labels.items() <= sample.labels.items():
                    return sample.value
        return None

    def run(self, name, **options):
        return Run(self.archive / name, **options)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def lines(self, run, table="steps"):
        """Every row as it was written, whatever its revision."""
        paths = sorted(self.archive.glob(f"{run}/nodes/*/{table}/*.jsonl"))
        return [json.loads(line) for path in paths for line in path.read_text().split("\n")[:-1]]

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
        return self.process.wait(60)
