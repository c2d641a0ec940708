"""The unit, and what the daemon tells systemd."""

import os
import re
import shlex
import shutil
import socket
import time

import pytest

from tests.deploy.sandbox import SPIKING, assert_spike_is_archived
from tests.support.processes import ROOT, execute
from trainvitals_daemon.sinks.systemd import Supervisor

FILES = ROOT / "deploy/systemd"
UNIT = dict(re.findall(r"^(\w+)=(.*)", (FILES / "trainvitals.service").read_text(), re.MULTILINE))
DAEMON, TRAINER = 990, 1500


@pytest.fixture
def systemd():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.settimeout(60)
        yield listener


def test_unit_is_valid_and_confined(folder):
    # It checks that the program exists.
    text = (FILES / "trainvitals.service").read_text().replace(UNIT["ExecStart"].split()[0], "/bin/true")
    (unit := folder / "trainvitals.service").write_text(text)
    verified = execute("systemd-analyze", "verify", unit)
    assert verified.stdout + verified.stderr == ""
    execute("systemd-analyze", "security", "--offline=true", "--threshold=25", unit)


def test_sysusers_makes_the_units_user_and_group(folder):
    (folder / "etc").mkdir()
    made = execute("systemd-sysusers", "--dry-run", f"--root={folder}", FILES / "sysusers.conf").stderr
    assert f"Creating user '{UNIT['User']}'" in made
    assert f"Creating group '{UNIT['Group']}'" in made


@pytest.mark.parametrize("is_abstract", [False, True])
def test_ready_then_watchdog_then_stopping(start_daemon, folder, systemd, is_abstract):
    address = f"{'@' * is_abstract}{folder}/notify"
    systemd.bind(address.replace("@", "\0"))
    daemon = start_daemon(NOTIFY_SOCKET=address, WATCHDOG_USEC="400000")
    assert systemd.recv(99) == b"READY=1"
    assert daemon.status().attempts == []
    assert [systemd.recv(99) for _ in range(3)] == [b"WATCHDOG=1"] * 3
    daemon.process.terminate()
    while (message := systemd.recv(99)) != b"STOPPING=1":
        assert message == b"WATCHDOG=1"
    assert daemon.stop() == 0


def test_daemon_that_cannot_start_is_never_ready(daemon, folder, systemd):
    systemd.bind(f"{folder}/notify")
    systemd.setblocking(False)
    second = execute(*daemon.process.args, check=False, NOTIFY_SOCKET=f"{folder}/notify")
    assert "already listening" in second.stderr
    with pytest.raises(BlockingIOError):
        systemd.recv(99)


@pytest.mark.parametrize(("pid", "messages"), [(os.getpid(), 1), (1, 0)], ids=["ours", "another's"])
def test_watchdog_is_fed_sparingly_and_only_by_the_watched_process(folder, systemd, pid, messages):
    systemd.bind(address := f"{folder}/notify")
    supervisor = Supervisor({"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "60000000", "WATCHDOG_PID": str(pid)})
    for _ in range(5):
        supervisor.feed_watchdog()
    supervisor.tell("END")
    assert list(iter(lambda: systemd.recv(99), b"END")) == [b"WATCHDOG=1"] * messages


def test_socket_that_nobody_reads_does_not_hold_up_ingest(folder, systemd, caplog):
    systemd.bind(address := f"{folder}/notify")
    supervisor, start = Supervisor({"NOTIFY_SOCKET": address}), time.monotonic()
    for _ in range(2000):
        supervisor.tell("WATCHDOG=1")
    assert time.monotonic() - start < 10
    assert len(caplog.records) == 1


@pytest.mark.wide
def test_units_command_serves_a_trainer_who_is_another_user(sandbox, systemd):
    runtime, state = (
        sandbox.volume(int(UNIT[f"{kind}DirectoryMode"], 8), DAEMON, DAEMON) for kind in ("Runtime", "State")
    )
    shutil.copy(FILES / "daemon.toml", config := sandbox.volume())
    systemd.bind(f"{config}/notify")
    (config / "notify").chmod(0o666)
    meeting = {f"/run/{UNIT['RuntimeDirectory']}": runtime}
    mounts = meeting | {f"/var/lib/{UNIT['StateDirectory']}": state, "/etc/trainvitals": config}
    variables = dict([UNIT["Environment"].split("="), ("NOTIFY_SOCKET", "/etc/trainvitals/notify")])
    command = ["sh", "-c", f'umask {UNIT["UMask"]}; exec "$@"', "sh", *shlex.split(UNIT["ExecStart"])]
    daemon = sandbox.start(command, DAEMON, [DAEMON], mounts, variables, read_only=True).listens()
    assert systemd.recv(99) == b"READY=1"

    job = {"TRAINVITALS": "1", "TRAINVITALS_RUN": "job", "USER": "trainer"}
    train = ["torchrun", "--standalone", "--nproc-per-node=2", "train.py", *SPIKING]
    sandbox.start(train, TRAINER, [TRAINER, DAEMON], meeting, job).succeeds()
    assert 'trainvitals_step{run="job"' in sandbox.fetch("http://127.0.0.1:9877/metrics")
    daemon.stop()

    assert_spike_is_archived(state / "job", ranks=2)
    export = ["trainvitals", "export", "/var/lib/trainvitals/job", "--table=alerts"]
    assert "grad_spike" in sandbox.start(export, TRAINER, [TRAINER, DAEMON], mounts, {}).succeeds()
    assert "Permission denied" in _refused(sandbox.start(export, TRAINER, [TRAINER], mounts, {}))


def _refused(process):
    assert process.wait(60) == 1
    return process.said()
