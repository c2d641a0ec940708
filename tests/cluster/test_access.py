"""Keys, users and the files that a daemon will open."""

import multiprocessing
import os
import shutil
import signal
import stat
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.archives import append
from tests.support.processes import DaemonProcess, eventually, free_port, trainvitals
from tests.support.ranks import Rank
from trainvitals.protocol import frames
from trainvitals.protocol.ring import ring_path
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.cli import doctor
from trainvitals_daemon.ingest.status import ask
from trainvitals_daemon.source import default_output

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it acts as other users")
ALICE, BOB, SERVICE, TRAINERS = 61001, 61002, 61003, 61000


@pytest.mark.parametrize("flag", ["--listen", "--upstream", "--endpoint"])
def test_tcp_beyond_loopback_is_refused_without_keys(folder, flag):
    # An address that is set aside for documentation. Nothing is opened.
    done = trainvitals("daemon", flag, "tcp://192.0.2.1:9878", cwd=folder, check=False)
    assert (done.returncode, "trainvitals keygen" in done.stderr) == (1, True)


def test_only_keys_on_the_list_can_write_or_set(folder):
    trainvitals("keygen", folder / "keys")
    trainvitals("keygen", folder / "own")
    # It sorts first, and must not replace the nodes' own.
    trainvitals("keygen", folder / "keys", "--name", "alice")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder / "keys").iterdir()} == {0o600}
    assert "no key is ever overwritten" in trainvitals("keygen", folder / "keys", check=False).stderr
    # It has the root's public key, and a secret one of its own making.
    shutil.copy(folder / "keys/root.key", folder / "own")
    address, daemons = f"tcp://127.0.0.1:{free_port()}", {}
    try:
        for name, flags in {
            "root": ["--listen", address, "--keys", folder / "keys"],
            "listed": ["--upstream", address, "--keys", folder / "keys"],
            "unlisted": ["--upstream", address, "--keys", folder / "own"],
            "keyless": ["--upstream", address],
        }.items():
            (folder / name).mkdir()
            daemons[name] = DaemonProcess(folder / name, flags=flags)
        root, ranks = daemons["root"], [Rank(daemons[name].endpoint, run=name) for name in list(daemons)[1:]]
        for rank in ranks:
            rank.step(1)
        eventually(
            lambda: (
                root.metric("step", run="listed")
                and root.metric("frames_rejected_total", reason="unknown_key")
            )
        )
        change = ["set", "interval=1", "--endpoint", address, "--keys"]
        assert trainvitals(*change, folder / "own", check=False).returncode == 1
        assert "listed: interval=1" in trainvitals(*change, folder / "keys").stdout
        assert [path.name for path in root.archive.glob("[!.]*")] == ["listed"]

        shutil.copy(folder / "own/node.key", folder / "keys/another.key")
        daemons["unlisted"].kill()
        daemons["unlisted"] = DaemonProcess(
            folder / "unlisted", flags=["--upstream", address, "--keys", folder / "own"]
        )
        eventually(lambda: root.metric("step", run="unlisted"))

        before = root.metric("frames_rejected_total", reason="unknown_key")
        (folder / "keys/node.key").rename(folder / "withdrawn")
        eventually(lambda: root.metric("frames_rejected_total", reason="unknown_key") > before)
        ranks[0].step(2)
        eventually(lambda: daemons["listed"].status().problem)
        assert root.metric("step", run="listed") == 1
        (folder / "withdrawn").rename(folder / "keys/node.key")
        eventually(lambda: root.metric("step", run="listed") == 2)
    finally:
        for daemon in daemons.values():
            daemon.kill()


def test_rank_reaches_a_keyed_endpoint(start_daemon, folder):
    trainvitals("keygen", folder / "keys")
    daemon = start_daemon(endpoint=f"tcp://127.0.0.1:{free_port()}", flags=["--keys", folder / "keys"])
    Rank(daemon.endpoint, run="keyless").step(1)
    rank = Rank(daemon.endpoint, keys=str(folder / "keys"))
    rank.step(1)
    eventually(lambda: daemon.metric("step", run="job"))
    assert daemon.metric("step", run="keyless") is None


def assert_denied(action):
    with pytest.raises(PermissionError):
        action()


def as_user(uid, action):
    """In a child that has become that user. Its assertions fail the test."""
    if (child := os.fork()) == 0:
        try:
            os.setgroups([TRAINERS])
            os.setgid(uid)
            os.setuid(uid)
            action()
        except BaseException:  # noqa: BLE001
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@needs_root
@pytest.mark.parametrize("mode", [0o3770, 0o755])
def test_doctor_tells_a_user_outside_the_group(daemon, folder, mode):
    folder.chmod(mode)

    def examine():
        lines = list(doctor._daemon_side(Settings(endpoint=daemon.endpoint)))
        assert (lines[0][0], "join its group" in lines[1][1]) == ("FAIL", True)

    as_user(ALICE, examine)


@needs_root
def test_report_of_a_run_that_is_only_for_reading_goes_to_the_working_folder(folder):
    folder.chmod(0o755)
    run = Run(append(folder / "job", steps=[{"step": 1}]))

    def choose():
        assert default_output(run, "report.html") == Path("job-report.html")

    as_user(ALICE, choose)
    assert default_output(run, "report.html") == folder / "job/report.html"


@needs_root
@pytest.mark.parametrize("transport", ["ipc", "tcp"])
def test_one_user_cannot_alter_anothers_run(start_daemon, folder, transport):
    os.chown(folder, 0, TRAINERS)
    folder.chmod(0o3770)
    address = f"tcp://127.0.0.1:{free_port()}" if transport == "tcp" else None
    daemon, joined = start_daemon(endpoint=address, TRAINVITALS_SHARED="1"), time.time()

    def alice():
        rank = Rank(daemon.endpoint, 0, 2, joined=joined, local_world_size=1, ticket="secret")
        (folder / "process").write_text(rank.process)
        rank.step(1, loss=1.0)
        eventually(lambda: ask(daemon.endpoint, 30).attempts)
        bob_is_done.wait()

    def bob():
        victim = (folder / "process").read_text()
        forger = Rank(daemon.endpoint, 0, 2, ring_bytes=0, joined=joined, local_world_size=1, uid=ALICE)
        forger.process, forger.sequence = victim, 100
        forger.step(2, loss=666.0)
        # The other rank of the very same launch, which claims to be Alice's.
        joiner = Rank(daemon.endpoint, 1, 2, joined=joined, local_world_size=1, uid=ALICE)
        joiner.step(1, loss=666.0)
        (own,) = eventually(lambda: ask(daemon.endpoint, 30, "secret").attempts)
        assert own.run == f"job-uid{BOB}"
        answer = ask(daemon.endpoint, 30, request=frames.Request("job", None, {"silence": "all"}))
        assert "no live run" in answer.refusal
        eventually(lambda: ask(daemon.endpoint, 30).rejected["forbidden"] == 2)
        for ring in folder.glob(f"*{victim}.ring"):
            for action in (ring.read_bytes, ring.unlink):
                assert_denied(action)

    bob_is_done = multiprocessing.Event()
    with ThreadPoolExecutor() as pool:
        trainer = pool.submit(as_user, ALICE, alice)
        try:
            eventually(lambda: daemon.metric("step", run="job"))
            as_user(BOB, bob)
            assert [it.finished for it in daemon.status().attempts if it.run == "job"] == [False]
        finally:
            bob_is_done.set()
        trainer.result()
    daemon.stop()
    assert [(row["step"], row["partial_loss"]) for row in daemon.run("job").rows("steps")] == [(1, 1.0)]


@needs_root
def test_ring_opens_to_the_daemons_user_and_no_other(folder):
    os.chown(folder, SERVICE, TRAINERS)
    folder.chmod(0o3770)
    as_user(ALICE, lambda: Rank(f"ipc://{folder}/d.sock").step(1))
    (ring,) = folder.glob("*.ring")

    as_user(SERVICE, lambda: ring.open("r+b").close())
    as_user(BOB, lambda: assert_denied(ring.read_bytes))


def test_daemon_opens_only_regular_rings_of_its_own_folder(daemon, folder):
    (folder / "elsewhere").mkdir()
    rank = Rank(f"ipc://{folder}/elsewhere/d.sock")
    rank.step(1)
    here, there = ring_path(folder / "d.sock", rank.process), rank.link.ring.path
    os.mkfifo(ring_path(folder / "d.sock", "f" * 16))
    ring_path(folder / "d.sock", "d" * 16).mkdir()
    for link in (here.symlink_to, here.hardlink_to):
        link(there)
        assert daemon.status("sweep now").attempts == []
        here.unlink()
    there.rename(here)
    assert len(daemon.status("sweep now").attempts) == 1


@pytest.mark.parametrize(
    "damage", [lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 200), os.unlink]
)
def test_ring_truncated_or_deleted_under_the_daemon(daemon, damage):
    rank = Rank(daemon.endpoint)
    for step in range(1, 31):
        rank.step(step)
        if step == 10:
            eventually(lambda: daemon.metric("step") == 10)
            daemon.process.send_signal(signal.SIGSTOP)
        if step == 20:
            damage(rank.link.ring.path)
    daemon.process.send_signal(signal.SIGCONT)
    rank.close()
    (attempt,) = eventually(lambda: [it for it in daemon.status().attempts if it.finished])

    steps = {row["step"] for row in daemon.run("job").rows("steps")}
    assert steps >= {*range(1, 11), *range(21, 31)}
    assert len(steps) + attempt.frames_lost >= 30
