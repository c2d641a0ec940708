"""Runs the deploy files' own command lines: as their users, at their paths, on a network of only loopback."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT, eventually
from trainvitals_daemon.archive.reader import Run

CONDA = ROOT / ".venv/servers/conda/bin"
PROGRAMS = "/opt/trainvitals/bin"
_MODULES = {"trainvitals": "trainvitals_daemon", "torchrun": "torch.distributed.run"}
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", "/etc/alternatives")
# As examples/train.py takes them.
SPIKING = ("--steps=30", "--spike-at=25")


class Process(subprocess.Popen):
    def send_signal(self, number):
        """To the program, since bwrap passes none on."""
        if self.poll() is None:
            for child in Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split():
                os.kill(int(child), number)

    def said(self):
        return self.log.read_text()

    def listens(self):
        eventually(lambda: "listening on" in self.said() or self.poll() is not None)
        assert self.poll() is None, self.said()
        return self

    def succeeds(self):
        assert self.wait(300) == 0, self.said()
        return self.said()

    def stop(self):
        self.terminate()
        return self.succeeds()


class Sandbox(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
            pytest.skip("other users and namespaces need root")
        self._folder = folder
        self.programs, self.hosts = self.volume(), folder / "hosts"
        self.hosts.write_text(f"127.0.0.1 localhost {os.uname().nodename}\n")
        for name, module in _MODULES.items():
            self.add_program(name, f'exec {sys.executable} -m {module} "$@"')
        self.add_program("python", f'exec {sys.executable} "$@"')
        holder = ["unshare", "--net", "sh", "-ec", "ip link set lo up; echo up; read _"]
        self._network = self.enter_context(
            subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert self._network.stdout.readline() == b"up\n"

    def volume(self, mode=0o755, user=0, group=0):
        path = Path(tempfile.mkdtemp(dir=self._folder))
        os.chown(path, user, group)
        path.chmod(mode)
        return path

    def add_program(self, name, script):
        (self.programs / name).write_text(f"#!/bin/bash\n{script}\n")
        (self.programs / name).chmod(0o755)

    def add_host(self, name, address):
        self.hosts.write_text(f"{self.hosts.read_text()}{address} {name}\n")

    def start(self, command, user, groups, mounts, variables, read_only=False, capabilities=()):
        """The first of `groups` is the user's own. Its working folder has train.py."""
        python = {
            sys.prefix,
            sys.base_prefix,
            *(it for it in sys.path if it.startswith("/") and Path(it) != ROOT),
        }
        shared = {path: path for path in (*_SYSTEM, *sorted(python)) if Path(path).exists()}
        shared |= {PROGRAMS: self.programs, "/etc/hosts": self.hosts}
        writable = {} if read_only else {"/tmp": self.volume(0o1777), "/dev/shm": self.volume(0o1777)}
        # A checkout may lie under /tmp, so what is shared is mounted last.
        layout = [(path, "--bind", source) for path, source in (writable | mounts).items()]
        layout += [(path, "--ro-bind", source) for path, source in shared.items()]
        layout.append(("/job/train.py", "--ro-bind", ROOT / "examples/train.py"))
        wrapper = [
            "nsenter",
            f"--net=/proc/{self._network.pid}/ns/net",
            "bwrap",
            "--proc",
            "/proc",
            "--dev",
            "/dev",
        ]
        for path, how, source in layout:
            wrapper += ["--perms", "0755", "--dir", Path(path).parent, how, source, path]
        wrapper += ["--remount-ro", "/", "--chdir", "/job", "setpriv", "--no-new-privs", "--inh-caps=-all"]
        wrapper += [f"--bounding-set=-all{''.join(f',+{it.lower()}' for it in capabilities)}"]
        wrapper += [f"--reuid={user}", f"--regid={groups[0]}", f"--groups={','.join(map(str, groups))}"]
        usual = {
            "PATH": f"{PROGRAMS}:/usr/bin:/usr/sbin:/bin",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        log = self.volume() / "log"
        with log.open("w") as output:
            process = Process(
                [*wrapper, *command],
                env=usual | variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.log = log
        self.callback(_end, process)
        return process

    def fetch(self, url):
        script = "import sys, urllib.request as it; print(it.urlopen(sys.argv[1]).read().decode())"
        return self.start(["python", "-c", script, url], 65534, [65534], {}, {}).succeeds()


def _end(process):
    if process.poll() is None:
        # torchrun's workers are in sessions of their own, and only it can end them.
        os.killpg(process.pid, signal.SIGTERM)
    process.wait()


def assert_spike_is_archived(folder, ranks):
    run = Run(folder)
    steps = [(row["step"], row["missing_ranks"]) for row in run.rows("steps")]
    assert steps == [(step, []) for step in range(1, 31)]
    assert {row["rank"] for row in run.rows("ranks")} == set(range(ranks))
    assert ("grad_spike", 25) in [(row["kind"], row["step"]) for row in run.rows("alerts")]
