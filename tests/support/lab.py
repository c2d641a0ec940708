"""Runs a function of tests/jobs on real ranks, with or without the probe, against a real daemon."""

import contextlib
import json
import pickle
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.processes import DaemonProcess, environment
from trainvitals_daemon.archive.reader import Run


@dataclass
class Outcome:
    # By rank.
    results: list
    logs: list
    attempts: list

    @property
    def run(self):
        (folder,) = {attempt.folder for attempt in self.attempts}
        return Run(Path(folder))

    @property
    def steps(self):
        return self.run.rows("steps")

    @property
    def alerts(self):
        return self.run.rows("alerts")

    @property
    def notes(self):
        return [note for attempt in self.attempts for note in attempt.notes]

    def column(self, name):
        return [row[name] for row in self.steps]

    def tensors(self, table="tensors"):
        """By (step, signal, name), with the cycle or the rank added where a row has one."""
        rows = [row for chunk in self.run.chunks(table) for row in chunk.iter_rows(named=True)]
        columns = ("step", "signal", "name", "cycle", "rank")
        return {tuple(row[key] for key in columns if row.get(key) is not None): row for row in rows}


class Lab:
    def __init__(self, folder, **variables):
        self.folder = folder
        self.daemon = DaemonProcess(folder, TRAINVITALS_WAIT_SECONDS="120", **variables)
        self._forkers = {}

    @classmethod
    @contextlib.contextmanager
    def temporary(cls, **variables):
        with (
            tempfile.TemporaryDirectory(prefix="tv") as name,
            contextlib.closing(cls(Path(name), **variables)) as lab,
        ):
            yield lab

    def probed(self, job, ranks=1, settings=None, env=None, expect_failures=False, dies=False, **arguments):
        """With nothing but TRAINVITALS variables set. For other `settings`, each rank restarts its probe."""
        variables = {
            "TRAINVITALS": "1",
            "TRAINVITALS_ENDPOINT": self.daemon.endpoint,
            "TRAINVITALS_INTERVAL": "1",
        }
        changed = {f"TRAINVITALS_{key}": value for key, value in (settings or {}).items()}
        outcome = self._run(
            variables, job, ranks, (env or {}) | changed, arguments, restart=bool(changed), dies=dies
        )
        assert expect_failures or not any("turned off" in log for log in outcome.logs), outcome.logs
        assert not any(self.daemon.status().rejected.values()), self.daemon.log.read_text()
        return outcome

    def bare(self, job, ranks=1, env=None, **arguments):
        return self._run({}, job, ranks, env, arguments)

    def close(self):
        for forker in self._forkers.values():
            forker.communicate("")
        self.daemon.stop()

    def _run(self, variables, job, ranks, env, arguments, restart=False, dies=False):
        key = json.dumps(variables, sort_keys=True)
        if key not in self._forkers:
            command = [sys.executable, "-m", "tests.support.forker"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._forkers[key] = subprocess.Popen(command, env=environment(**variables), text=True, **pipes)
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        module, function = job.rsplit(".", 1)
        request = {
            "module": f"tests.jobs.{module}",
            "function": function,
            "arguments": arguments,
            "ranks": ranks,
            "restart": restart,
            "folder": str(folder),
            "environment": {"TRAINVITALS_TICKET": folder.name, "TRAINVITALS_ENDPOINT": self.daemon.endpoint}
            | (env or {}),
        }
        print(json.dumps(request), file=self._forkers[key].stdin, flush=True)
        failed = int(self._forkers[key].stdout.readline())
        logs = [(folder / f"{rank}.log").read_text() for rank in range(ranks)]
        assert failed == dies, "\n".join(log[-3000:] for log in logs)
        results = [
            pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(ranks) if not dies
        ]
        attempts = [item for item in self.daemon.status(folder.name).attempts if item.ticket == folder.name]
        return Outcome(results, logs, attempts)
