"""One daemon that is killed, or whose disk fills, and what it leaves behind."""

import contextlib
import gc
import gzip
import os
import subprocess
import time
from pathlib import Path

import msgspec
import pytest

from tests.cluster import chaos
from tests.support.alertmanager import Receiver
from tests.support.processes import eventually, get
from tests.support.ranks import Rank
from tests.support.streams import feed, healthy, scaled
from trainvitals.protocol.alerting import Rule
from trainvitals.protocol.frames import Entry
from trainvitals.protocol.settings import Settings
from trainvitals_daemon.archive import retention
from trainvitals_daemon.detectors import memory
from trainvitals_daemon.detectors.incidents import Incidents
from trainvitals_daemon.ingest.daemon import Daemon
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.sinks import prometheus


def finished(daemon):
    return eventually(lambda: [attempt for attempt in daemon.status().attempts if attempt.finished])


@contextlib.contextmanager
def small_disk(path, size):
    path.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size}", "none", path], capture_output=True
    ).returncode:
        pytest.skip("this user cannot mount a file system")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def fill(path):
    with contextlib.suppress(OSError), path.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_killed_daemon_writes_no_step_twice_and_keeps_a_late_log(start_daemon):
    first = start_daemon()
    rank = Rank(first.endpoint)
    for step in range(1, 51):
        rank.step(step)
    eventually(lambda: len(first.lines("job")) == 50)
    first.kill()
    rank.log(50, val_loss=0.5)
    for step in range(51, 61):
        rank.step(step)
    rank.link.abandon()
    second = start_daemon()
    (attempt,) = finished(second)

    written = [(row["step"], row["revision"]) for row in second.lines("job")]
    assert written == [*((step, 0) for step in range(1, 51)), (50, 1), *((step, 0) for step in range(51, 61))]
    assert [(row["val_loss"], row["grad_norm"]) for row in second.run("job").rows("steps")][49] == (0.5, 5)
    assert (attempt.frames_lost, list(second.archive.rglob(".state*"))) == (0, [])


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_baselines_and_open_incidents_survive_a_restart(start_daemon, end):
    with Receiver() as webhook:
        daemon = start_daemon(TRAINVITALS_WEBHOOK=webhook.url)
        rank = Rank(daemon.endpoint)
        for step in range(1, 171):
            # Too mild for a daemon without a baseline, which would take it for the usual.
            rank.step(step, (18.0, 24.0) if 100 <= step < 140 or step == 160 else (3.0, 4.0))
            if step == 130:
                eventually(lambda: daemon.metric("step") == 130 and len(webhook.bodies) == 2)  # noqa: B023
                time.sleep(0.6)
                getattr(daemon, end)()
                daemon = start_daemon(TRAINVITALS_WEBHOOK=webhook.url)
        rank.close()
        finished(daemon)
        daemon.stop()

    alerts = [(row["step"], row["severity"], row["end_step"]) for row in daemon.run("job").rows("alerts")]
    assert alerts == [(100, "critical", 139), (160, "warning", 160)]
    assert [body["change"] for body in webhook.bodies] == ["raised", "escalated", "ended", "raised", "ended"]


@pytest.mark.parametrize("cut", [1, 150, 205, 230, 399])
def test_detectors_go_on_from_their_saved_state_as_if_never_stopped(cut):
    rows, rules = scaled(healthy(), 200, 240, grad_norm=30, loss=3), [Rule("own", "steps", "loss", ratio=2)]
    before, after = Incidents(rules), Incidents(rules)
    events = [event for row in rows[:cut] for event in before.observe(MergedStep(row))]
    after.restore(memory.loads(memory.dumps(before.state())))

    assert events + feed(after, rows[cut:]) == feed(Incidents(rules), rows)


def test_saved_state_can_make_nothing_but_detectors():
    stamp, _ = msgspec.msgpack.decode(memory.dumps(None))
    for module, name in (("subprocess", "Popen"), (memory.__name__, "Path"), (memory.__name__, "loads")):
        assert memory.loads(msgspec.msgpack.encode([stamp, ["object", module, name, {}]])) is None
    assert memory.loads(memory.dumps([1, 2])[:-1]) is None


def test_torn_last_line_costs_nothing_that_the_ring_has(start_daemon):
    first = start_daemon()
    rank = Rank(first.endpoint)
    for step in range(1, 6):
        rank.step(step)
    eventually(lambda: len(first.lines("job")) == 5)
    first.kill()
    (segment,) = first.archive.glob("job/nodes/*/steps/*")
    os.truncate(segment, segment.stat().st_size - 20)
    rank.close()
    second = start_daemon()
    finished(second)

    assert [row["step"] for row in second.lines("job")] == [1, 2, 3, 4, 5]
    assert "ends in a torn line" in second.log.read_text()


def test_full_disk_costs_only_the_steps_of_that_time(start_daemon, folder):
    with small_disk(folder / "disk", "1m") as disk:
        daemon = start_daemon(archive=disk)
        rank = Rank(daemon.endpoint)
        for steps, afterwards in ((range(1, 21), fill), (range(21, 81), os.unlink), (range(81, 101), str)):
            for step in steps:
                rank.step(step, (3e3, 4.0) if step == 60 else (3.0, 4.0))
            eventually(lambda: daemon.metric("step") == step)  # noqa: B023
            afterwards(disk / "filler")
        assert daemon.metric("incidents_total", kind="grad_spike", severity="critical") == 1
        assert daemon.metric("archive_errors_total") > 0
        with pytest.raises(OSError, match="503"):
            get(f"{daemon.url}/healthz")
        rank.close()
        daemon.stop()

        steps = {row["step"] for row in daemon.run("job").rows("steps")}
        assert {*range(1, 20), *range(81, 101)} <= steps < set(range(1, 101))
        assert all(
            chunk["count"].to_list() == [2] * len(chunk) for chunk in daemon.run("job").chunks("tensors")
        )
        assert "No space left on device" in daemon.log.read_text()


def test_full_shared_memory_leaves_the_socket(start_daemon, folder, capfd):
    with small_disk(folder / "shm", "256k") as shared:
        daemon = start_daemon(endpoint=f"ipc://{shared}/d.sock")
        rank = Rank(daemon.endpoint)
        for step in range(1, 21):
            rank.step(step)
        rank.close()
        (attempt,) = finished(daemon)
        daemon.stop()

        assert (attempt.steps, attempt.frames_lost, list(shared.glob("*.ring"))) == (20, 0, [])
        assert "No space left on device" in capfd.readouterr().err


def test_finished_runs_leave_no_ring_thread_or_descriptor(daemon, folder):
    def after(runs):
        for number in runs:
            rank = Rank(daemon.endpoint, run=f"job{number}")
            rank.entries += [Entry("grad", f"unused.{index}") for index in range(2000)]
            for step in range(1, 4):
                rank.step(step)
            rank.close()
            daemon.status("sweep now")
        eventually(lambda: all(attempt.finished for attempt in daemon.status().attempts))
        process = Path(f"/proc/{daemon.process.pid}")
        return [len(list((process / name).iterdir())) for name in ("task", "fd")]

    before = after(range(3))
    # The connection of the last query may not have been closed yet.
    assert after(range(3, 30)) == pytest.approx(before, abs=2)
    assert not list(folder.glob("*.ring"))


def test_finished_run_lets_go_of_its_series_and_its_tensors(folder, monkeypatch):
    monkeypatch.setattr(prometheus, "LINGER_SECONDS", 0)
    loaded = Settings(
        endpoint=f"ipc://{folder}/d.sock", archive=str(folder / "vitals"), metrics="127.0.0.1:0"
    )

    def indexes():
        gc.collect()
        return sum(type(it) is TensorIndex for it in gc.get_objects())

    before, rank = indexes(), Rank(loaded.endpoint)
    for step in range(1, 31):
        rank.step(step, (3e3, 4.0) if step == 20 else (3.0, 4.0))
    rank.close()
    with contextlib.closing(Daemon(loaded)) as daemon:
        daemon.serve(lambda: bool(daemon.status().attempts) and 'run="job"' not in get(daemon.metrics_url))
        assert (daemon.status().attempts[0].steps, indexes()) == (30, before)


def test_nothing_is_deleted_without_a_retention_and_only_old_files_of_ours_with_one(start_daemon, folder):
    daemon = start_daemon()
    for name in ("old", "recent", "annotated"):
        rank = Rank(daemon.endpoint, run=name)
        rank.step(1)
        rank.close()
    daemon.stop()
    (daemon.archive / "annotated/nodes/notes.txt").write_text("mine")
    (steps,) = daemon.archive.glob("recent/nodes/*/steps")
    closed = steps / "0001-000000.steps-0-0.jsonl.gz"
    closed.write_bytes(gzip.compress(b""))
    for path in (closed, *daemon.archive.glob("old/**/*"), *daemon.archive.glob("annotated/**/*")):
        os.utime(path, (0, time.time() - 3 * 86400))
    everything = set(daemon.archive.rglob("*"))

    start_daemon().stop()
    retention.expire(daemon.archive, 4, ())
    assert set(daemon.archive.rglob("*")) == everything
    start_daemon(TRAINVITALS_RETENTION_DAYS="2").stop()
    kept = {path for path in everything if "recent" in path.parts and path != closed}
    assert set(daemon.archive.rglob("*")) - kept == {
        daemon.archive / "annotated" / it for it in ("", "nodes", "nodes/notes.txt")
    }
    assert len(daemon.run("recent").rows("steps")) == 1


def test_short_chaos(folder):
    assert chaos.run(folder, seed=1, faults=14)["steps"] > 100
