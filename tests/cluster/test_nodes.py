"""A root and two nodes, fed by synthetic ranks."""

import math
import os
import shutil
import time

import pytest

from tests.support.alertmanager import Receiver
from tests.support.cluster import Cable, Cluster
from tests.support.processes import ROOT, eventually, free_port, trainvitals
from tests.support.ranks import Rank
from trainvitals.protocol.ring import Activity

QUICK = {"TRAINVITALS_WAIT_SECONDS": "0.3"}


def job(cluster, world=4, **changes):
    changes = {"local_world_size": world // 2, "joined": time.time()} | changes
    return [Rank(cluster.daemons[rank % 2].endpoint, rank, world, **changes) for rank in range(world)]


def train(ranks, steps, spike_at=None):
    for step in steps:
        for rank in ranks:
            rank.step(step, (3e3, 4e3) if step == spike_at else (3.0, 4.0), loss=1.0 + rank.identity.rank)


def finish(cluster, ranks):
    for rank in ranks:
        rank.close()
    return eventually(cluster.finished)


def assert_whole(cluster, steps):
    rows = cluster.root.run("job").rows("steps")
    assert [(row["step"], row["grad_norm"], row["loss"], row["missing_ranks"]) for row in rows] == [
        (step, pytest.approx(10), 2.5, []) for step in steps
    ]


def test_root_has_the_whole_job_and_pages_once_while_nodes_are_partial(folder):
    with Receiver() as webhook, Cluster(folder, TRAINVITALS_WEBHOOK=webhook.url) as cluster:
        ranks, node = job(cluster), cluster.daemons[1]
        train(ranks, range(1, 21), spike_at=20)
        eventually(lambda: ranks[1].link.listen() or ranks[1].link.incidents)

        assert cluster.root.metric("grad_norm", scope="job") == 1e4
        eventually(lambda: cluster.root.metric("nodes_connected") == 2)
        assert (node.metric("partial_grad_norm", scope="node"), node.metric("grad_norm")) == (
            pytest.approx(5e3 * math.sqrt(2)),
            None,
        )
        assert node.metric("incidents_total", kind="grad_spike", severity="critical") == 0
        refused = trainvitals("set", "interval=5", "--endpoint", node.endpoint, check=False)
        assert cluster.cables[1].address in refused.stderr
        trainvitals("set", "interval=5", "--at", "30", "--endpoint", cluster.listen)
        changes = []
        eventually(lambda: changes.extend(ranks[3].link.take_changes()) or any(it.settings for it in changes))
        assert (changes[-1].first_step, changes[-1].settings) == (30, {"interval": 5})

        train(ranks, range(21, 41))
        ranks[3].log(40, val_loss=0.5)
        finish(cluster, ranks)
        eventually(lambda: [body["change"] for body in webhook.bodies] == ["raised", "ended"])
        assert cluster.root.run("job").rows("steps")[-1]["val_loss"] == 0.5
        assert {tuple(row["missing_ranks"]) for row in node.run("job").rows("steps")} == {(0, 2)}
        eventually(lambda: node.metric("backlog_bytes") == 0)


@pytest.mark.parametrize("killed", [None, "root", 1])
def test_root_catches_up_after_a_partition(folder, killed):
    with Cluster(folder, **QUICK) as cluster:
        ranks = job(cluster)
        train(ranks, range(1, 11))
        eventually(lambda: cluster.root.metric("step") == 10)
        cluster.cables[1].is_cut = True
        train(ranks, range(11, 201))
        eventually(lambda: cluster.root.metric("step") == cluster.daemons[1].metric("step") == 200)
        assert (cluster.root.metric("missing_ranks"), cluster.root.metric("grad_norm")) == (2, None)
        if killed is not None:
            # Long enough for rings and backlogs to have been acknowledged.
            time.sleep(1)
            cluster.daemons[killed].kill()
            cluster.start(killed)
        cluster.cables[1].is_cut = False
        # Its last steps before the cut come again too, and must not stay on a new root's shelf.
        eventually(
            lambda: any(row["step"] == 11 and not row["missing_ranks"] for row in cluster.root.lines("job"))
        )
        train(ranks, range(201, 211))
        (attempt,) = finish(cluster, ranks)

        assert_whole(cluster, range(1, 211))
        chunks = cluster.root.run("job").chunks("tensors")
        assert [count for chunk in chunks for count in chunk["count"]] == [8] * 2 * 210
        assert (attempt.frames_lost, cluster.root.run("job").rows("alerts")) == (0, [])
        eventually(lambda: cluster.root.metric("backlog_bytes") == 0)


def test_node_that_is_first_heard_after_the_job_has_ended(folder):
    with Cluster(folder, **QUICK) as cluster:
        cluster.cables[1].is_cut = True
        ranks = job(cluster)
        train(ranks, range(1, 41))
        finish(cluster, ranks)
        cluster.cables[1].is_cut = False

        eventually(lambda: len(cluster.finished() or ()) == 2)
        assert_whole(cluster, range(1, 41))
        assert {row["attempt"] for row in cluster.root.lines("job")} == {1}


def test_daemon_with_both_flags_passes_on_a_node_that_comes_late(folder):
    with Cluster(folder, nodes=1, **QUICK) as cluster:
        cluster.daemons[0].stop()
        middle = cluster.start(0, "--listen", listen := f"tcp://127.0.0.1:{free_port()}")
        cluster.cables.append(cable := Cable(int(listen.rpartition(":")[2])))
        cable.is_cut = True
        cluster.start(1)
        ranks = job(cluster)
        train(ranks, range(1, 41))
        eventually(lambda: middle.metric("step") == cluster.root.metric("step") == 40)
        cable.is_cut = False
        eventually(lambda: cluster.root.metric("missing_ranks") == 0)
        finish(cluster, ranks)

        assert_whole(cluster, range(1, 41))


@pytest.mark.parametrize("dies", [False, True])
def test_last_steps_sent_again_to_a_later_root_do_not_page_again(folder, dies):
    with Cluster(folder, nodes=1, **QUICK) as cluster:
        rank = Rank(cluster.daemons[0].endpoint)
        for step in range(1, 6):
            rank.step(step, loss=math.nan if step == 5 else 1.0)
        eventually(lambda: cluster.root.metric("step") == 5)
        cluster.root.stop()
        rank.link.abandon() if dies else rank.close()
        eventually(lambda: cluster.daemons[0].status().attempts[0].finished)
        cluster.daemons[0].kill()
        # As if the root's last receipt never reached the node.
        backlog = shutil.copytree(cluster.daemons[0].archive / ".backlog", folder / "kept")
        paged = []
        for _ in range(2):
            shutil.copytree(backlog, cluster.daemons[0].archive / ".backlog", dirs_exist_ok=True)
            cluster.start("root"), cluster.start(0)
            eventually(cluster.finished)
            cluster.daemons[0].kill(), cluster.root.stop()
            paged.append(cluster.root.log.read_text().count("CRITICAL"))

        assert paged == [dies, 0]


def test_full_backlog_drops_its_oldest_steps_and_says_so(folder):
    with Cluster(folder, **QUICK) as cluster:
        cluster.daemons[1].stop()
        node, cluster.cables[1].is_cut = cluster.start(1, TRAINVITALS_BACKLOG_MEGABYTES="1"), True
        ranks = job(cluster)
        for step in range(1, 31):
            for rank in ranks:
                rank.step(step, sample_ids=["x" * 30_000])
            eventually(lambda: node.metric("step") == step)  # noqa: B023
        dropped = eventually(
            lambda: node.metric("backlog_dropped_total") >= 13 and node.metric("backlog_dropped_total")
        )
        assert node.metric("backlog_bytes") <= 1 << 20
        cluster.cables[1].is_cut = False
        eventually(lambda: cluster.root.metric("missing_ranks") == 0)
        finish(cluster, ranks)

        lacking = [row["step"] for row in cluster.root.run("job").rows("steps") if row["missing_ranks"]]
        assert lacking == list(range(1, int(dropped) + 1))
        assert "the backlog is full" in node.log.read_text()


def test_node_whose_clock_is_a_day_ahead_joins_the_same_attempt(folder):
    (folder / "sitecustomize.py").write_text(
        "import time; real = time.time; time.time = lambda: real() + 86400"
    )
    with Cluster(folder) as cluster:
        cluster.daemons[1].stop()
        cluster.start(1, PYTHONPATH=f"{folder}{os.pathsep}{ROOT}")
        ranks = job(cluster)
        for rank in ranks[1::2]:
            rank.shift_clock(86400)
        train(ranks, range(1, 6))
        finish(cluster, ranks)

        assert_whole(cluster, range(1, 6))
        assert abs(cluster.root.run("job").rows("steps")[0]["time"] - time.time()) < 600


def test_rank_that_dies_on_another_node_is_named_by_the_root(folder):
    with Cluster(folder) as cluster:
        ranks = job(cluster)
        train(ranks, range(1, 6))
        eventually(lambda: cluster.root.metric("step") == 5)
        ranks[3].link.ring.mark(Activity(5, "between"))
        ranks[3].link.abandon()

        (alert,) = eventually(lambda: cluster.root.run("job").rows("alerts"))
        assert [alert[key] for key in ("kind", "rank", "step", "last_healthy_step")] == ["rank_lost", 3, 6, 5]


def test_restart_from_an_earlier_checkpoint_with_another_world_size(folder):
    with Cluster(folder) as cluster:
        ranks = job(cluster, 2, step_source="set_step", joined=time.time() - 50)
        train(ranks, range(1, 9))
        finish(cluster, ranks)
        ranks = job(cluster, 4, step_source="set_step", started=time.time() - 5)
        train(ranks, range(6, 11))
        eventually(lambda: cluster.root.metric("attempt") == 2)
        finish(cluster, ranks)

        rows = [(row["attempt"], row["step"], row["loss"]) for row in cluster.root.run("job").rows("steps")]
        assert rows == [(1, step, 1.5) for step in range(1, 6)] + [(2, step, 2.5) for step in range(6, 11)]
