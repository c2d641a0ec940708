"""Late, absent and restarted ranks, against a real daemon."""

import json
import math
import signal
import time

import pytest

from tests.support.processes import eventually, free_port
from tests.support.ranks import Rank

QUICK = {"TRAINVITALS_WAIT_SECONDS": "0.3"}


def steps_of(daemon, name="job"):
    return daemon.run(name).rows("steps") if list((daemon.archive / name).glob("nodes/*/steps")) else []


def lines_of(daemon, table):
    paths = sorted(daemon.archive.glob(f"job/nodes/*/{table}/*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def test_late_rank_is_named_and_then_revises_the_step(start_daemon):
    daemon = start_daemon(**QUICK)
    early, late = Rank(daemon.endpoint, 0, 2), Rank(daemon.endpoint, 1, 2)
    early.step(1)
    (row,) = eventually(lambda: steps_of(daemon))
    assert (row["missing_ranks"], row["grad_norm"], row["loss"], row["tokens"]) == ([1], None, None, None)
    assert (row["partial_grad_norm"], row["partial_loss"]) == (5, 2)
    assert daemon.metric("grad_norm") is None

    late.step(1, (12.0, 0.0), loss=4.0)
    (row,) = eventually(lambda: [row for row in steps_of(daemon) if row["revision"] == 1])
    assert (row["missing_ranks"], row["grad_norm"], row["loss"], row["tokens_per_second"]) == ([], 13, 3, 40)
    (tensors,) = daemon.run("job").chunks("tensors")
    assert tensors["norm"].to_list() == pytest.approx([math.hypot(3, 12), 4])
    assert daemon.metric("steps_total") == 1


def test_spike_in_a_late_rank_pages_once(start_daemon):
    daemon = start_daemon(**QUICK)
    ranks = [Rank(daemon.endpoint, rank, 3) for rank in range(3)]
    for step in range(1, 21):
        for rank in ranks:
            rank.step(step)
    for number, rank in enumerate(ranks):
        rank.step(21, (3.0, 4000.0 if number else 4.0))
        eventually(lambda: daemon.metric("step") == 21 and daemon.metric("missing_ranks") == 2 - number)  # noqa: B023
    daemon.stop()

    assert [(row["step"], row["name"]) for row in daemon.run("job").rows("alerts")] == [
        (21, "layers.1.weight")
    ]
    assert daemon.log.read_text().count("grad_spike at step 21") == 1


def test_daemon_waits_only_for_the_ranks_it_serves_and_still_alerts(start_daemon):
    daemon = start_daemon(TRAINVITALS_WAIT_SECONDS="3000")
    ranks = [Rank(daemon.endpoint, rank, 4, local_world_size=2) for rank in (2, 3)]
    for step in range(1, 21):
        for rank in ranks:
            rank.step(step, (3000.0 if step == 20 else 3.0, 4.0))
    eventually(lambda: daemon.metric("incidents_open", kind="grad_spike", severity="critical"))

    assert "partial" in daemon.run("job").rows("alerts")[0]["message"]
    assert steps_of(daemon)[0]["missing_ranks"] == [0, 1]
    assert daemon.metric("grad_norm_peak", source="partial") > 3000


def test_daemons_that_share_an_archive_share_the_attempt(start_daemon, folder):
    nodes = [start_daemon(endpoint=f"ipc://{folder}/{name}.sock") for name in "ab"]
    for number, node in enumerate(nodes):
        rank = Rank(node.endpoint, number, 2, local_world_size=1)
        rank.step(1)
        rank.close()
        node.stop()
    assert [row["attempt"] for row in steps_of(nodes[0])] == [1]
    assert sorted(row["rank"] for row in nodes[0].run("job").rows("ranks")) == [0, 1]


def test_logs_just_after_a_step_cost_no_second_row(daemon):
    rank = Rank(daemon.endpoint)
    for step in range(1, 6):
        rank.step(step)
        rank.log(step, accuracy=step / 10)
    rank.close()
    daemon.stop()
    assert [(row["step"], row["accuracy"]) for row in lines_of(daemon, "steps")] == [
        (step, step / 10) for step in range(1, 6)
    ]


def test_steps_around_an_incident_get_tensor_rows(start_daemon):
    daemon = start_daemon(TRAINVITALS_INCIDENT_SIGNALS="none")
    rank = Rank(daemon.endpoint, interval=25)
    for step in range(1, 61):
        rank.step(step, (math.nan if step == 37 else 3.0, 4.0))
    rank.close()
    daemon.stop()

    (tensors,) = daemon.run("job").chunks("tensors")
    assert sorted(set(tensors["step"])) == [25, *range(32, 43), 50]
    (alert,) = daemon.run("job").rows("alerts")
    assert (alert["kind"], alert["step"], alert["end_step"], alert["name"]) == (
        "nonfinite",
        37,
        37,
        "layers.0.weight",
    )
    assert lines_of(daemon, "steps")[36]["grad_norm"] == "NaN"


def test_runs_share_a_daemon_and_relaunches_are_attempts(daemon):
    now = time.time()
    ranks = [
        Rank(daemon.endpoint, started=now - 100, joined=now - 90),
        Rank(daemon.endpoint, run="other", launch="1" * 16),
        Rank(daemon.endpoint, started=now - 10),
    ]
    for number, rank in enumerate(ranks, 1):
        rank.step(1, loss=float(number))
        eventually(lambda: len(daemon.status().attempts) == number)  # noqa: B023
    assert (daemon.metric("loss", run="job"), daemon.metric("loss", run="other")) == (3, 2)
    daemon.stop()
    assert [(row["attempt"], row["loss"]) for row in steps_of(daemon)] == [(1, 1), (2, 3)]


def test_each_unnamed_launch_is_a_run_of_its_own(daemon):
    now = time.time()
    for started in (now - 10, now - 5):
        rank = Rank(daemon.endpoint, named=False, started=started, joined=started + 0.1)
        rank.step(1)
        rank.close()
    daemon.stop()
    assert [len(steps_of(daemon, path.name)) for path in daemon.archive.glob("job-*")] == [1, 1]


@pytest.mark.parametrize("transport", ["ring", "socket", "tcp"])
def test_every_transport_delivers_every_step_once(start_daemon, folder, transport):
    daemon = start_daemon(endpoint=f"tcp://127.0.0.1:{free_port()}" if transport == "tcp" else None)
    rank = Rank(daemon.endpoint, ring_bytes=0 if transport == "socket" else 1 << 20)
    for step in range(1, 301):
        rank.step(step)
    assert len(list(folder.glob("*.ring"))) == (transport == "ring")
    # Without a ring, a rank that leaves waits only a second for a busy daemon.
    eventually(lambda: daemon.metric("step") == 300)
    rank.close()
    eventually(lambda: any(attempt.finished for attempt in daemon.status().attempts))

    assert [row["step"] for row in lines_of(daemon, "steps")] == list(range(1, 301))
    assert daemon.metric("frames_lost_total") == 0
    assert not list(folder.glob("*.ring"))


def test_ring_bridges_an_absent_and_a_restarted_daemon(start_daemon, folder):
    rank = Rank(f"ipc://{folder}/d.sock", named=False)
    rank.step(1)
    first = start_daemon()
    rank.step(2)
    eventually(lambda: first.metric("step") == 2)
    assert first.stop() == 0
    rank.step(3)
    rank.close()
    second = start_daemon()
    (attempt,) = eventually(lambda: [attempt for attempt in second.status().attempts if attempt.finished])

    rows = second.run(attempt.run).rows("steps")
    assert [(row["attempt"], row["step"]) for row in rows] == [(1, 1), (1, 2), (1, 3)]
    assert (attempt.steps, attempt.frames_lost) == (1, 0)


def test_stopped_daemon_blocks_no_send_and_what_is_lost_is_counted(daemon):
    rank = Rank(daemon.endpoint, ring_bytes=1 << 16)
    rank.step(1)
    eventually(lambda: daemon.metric("step"))
    daemon.process.send_signal(signal.SIGSTOP)
    for step in range(2, 5001):
        rank.step(step)
    rank.close()
    daemon.process.send_signal(signal.SIGCONT)
    (attempt,) = eventually(lambda: [attempt for attempt in daemon.status().attempts if attempt.finished])

    assert steps_of(daemon)[-1]["step"] == 5000
    assert 0 < 5000 - attempt.steps <= attempt.frames_lost


def test_rings_without_a_daemon_do_not_pile_up(folder):
    for _ in range(80):
        Rank(f"ipc://{folder}/d.sock", ring_bytes=4096).link.abandon()
    assert len(list(folder.glob("*.ring"))) == 65
