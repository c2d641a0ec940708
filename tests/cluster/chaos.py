"""Kills, stops and restarts daemons and ranks at random, then checks the root's archive against the ranks.

python -m tests.cluster.chaos --faults 200 --seed 1
"""

import argparse
import itertools
import math
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.cluster import Cluster
from tests.support.processes import environment, eventually
from trainvitals.protocol.catalogue import ROW_KEYS

WORLD = 4
# A rank writes each step's number, and how long sending took, once it has sent it.
TRAINER = """
import os, signal, sys, time
from tests.support.ranks import Rank
endpoint, rank, launch, first, launched = sys.argv[1], *map(int, sys.argv[2:5]), float(sys.argv[5])
signals = []
for number in (signal.SIGTERM, signal.SIGCONT):
    signal.signal(number, lambda number, _: signals.append(number))
facts = {"local_world_size": 2, "started": launched, "joined": launched, "interval": 5}
trainer, step = Rank(endpoint, rank, 4, 4 << 20, step_source="set_step", **facts), first
while signal.SIGTERM not in signals:
    started, before = time.monotonic(), len(signals)
    trainer.step(step, (step, rank + 1.0), loss=float(launch))
    if step % 7 == 0:
        trainer.log(step, val_loss=float(step))
    os.write(1, f"{step} {(time.monotonic() - started) * (len(signals) == before)}\\n".encode())
    step += 1
    time.sleep(0.04)
trainer.close()
"""


class Launch:
    def __init__(self, cluster, folder, number, first_step):
        self.number, launched = number, time.time()
        self._journals = [folder / f"{number}-{rank}.journal" for rank in range(WORLD)]
        self.ranks = []
        for rank, journal in enumerate(self._journals):
            arguments = map(str, (cluster.daemons[rank % 2].endpoint, rank, number, first_step, launched))
            with journal.open("w") as output:
                self.ranks.append(
                    subprocess.Popen(
                        [sys.executable, "-c", TRAINER, *arguments], env=environment(), stdout=output
                    )
                )
        self.advance(1)

    def sent(self, rank):
        """By step, the seconds that sending took."""
        lines = self._journals[rank].read_text().split("\n")[:-1]
        return {int(step): float(seconds) for step, seconds in map(str.split, lines)}

    def advance(self, steps, without=None):
        """Returns only if nothing holds the ranks up."""
        goals = {rank: len(self.sent(rank)) + steps for rank in range(WORLD) if rank != without}
        eventually(lambda: all(len(self.sent(rank)) >= goal for rank, goal in goals.items()))

    def end(self):
        for rank in self.ranks:
            rank.terminate()
        for rank in self.ranks:
            rank.wait()


def _strike(cluster, launches, folder, generator, down):
    """One fault. A daemon that it leaves `down` stays so through the next ones."""
    launch, lasting = launches[-1], generator.choice([0, 1, 3, 10, 20])
    kind = generator.choices(
        ["kill", "stop", "restart", "cut", "stop rank", "kill rank"], [8, 3, 2, 2, 3, 1]
    )[0]
    name, rank = (
        generator.choice([it for it in cluster.daemons if it not in down]),
        generator.randrange(WORLD),
    )
    daemon = cluster.daemons[name]
    if kind in ("kill", "restart"):
        daemon.kill() if kind == "kill" or down else daemon.stop()
        down.append(name)
        launch.advance(lasting)
    elif kind == "stop":
        daemon.process.send_signal(signal.SIGSTOP)
        launch.advance(lasting)
        daemon.process.send_signal(signal.SIGCONT)
    elif kind == "cut":
        cluster.cables[rank % 2].is_cut = not cluster.cables[rank % 2].is_cut
    elif kind == "stop rank":
        launch.ranks[rank].send_signal(signal.SIGSTOP)
        launch.advance(lasting, without=rank)
        launch.ranks[rank].send_signal(signal.SIGCONT)
    else:
        launch.ranks[rank].kill()
        launch.advance(lasting, without=rank)
        launch.end()
        launches.append(Launch(cluster, folder, len(launches) + 1, max(max(launch.sent(rank)) - 10, 1)))
    while down and (len(down) == len(cluster.daemons) or generator.random() < 0.7):
        cluster.start(down.pop(0))
    return kind


def _check(cluster, launches):
    run = cluster.root.run("job", all_attempts=True)
    rows = {(int(row["loss"] or row["partial_loss"]), row["step"]): row for row in run.rows("steps")}
    assert len(rows) == len(run.rows("steps")), "a step is in two attempts"
    assert all(row["attempt"] == launch for (launch, _), row in rows.items()), "the attempts are out of order"
    for launch in launches:
        sent = [launch.sent(rank) for rank in range(WORLD)]
        for step in set().union(*sent):
            row, senders = (
                rows.get((launch.number, step)),
                {rank for rank in range(WORLD) if step in sent[rank]},
            )
            assert row, (launch.number, step, senders)
            assert senders.isdisjoint(row["missing_ranks"]), (launch.number, step, senders, row)
            heard = set(range(WORLD)).difference(row["missing_ranks"])
            # A frame that counted twice would show here.
            norm = math.sqrt(sum(step**2 + (rank + 1) ** 2 for rank in heard))
            assert math.isclose(row["grad_norm"] or row["partial_grad_norm"], norm), row
            assert row["tokens"] in (None, 10 * WORLD), row
            assert row.get("val_loss") == (None if step % 7 else step), row
    counts = {
        (it["attempt"], it["step"]): it["count"]
        for chunk in run.chunks("tensors")
        for it in chunk.iter_rows(named=True)
    }
    assert all(
        counts[key] == 2 * WORLD for key, row in rows.items() if not (key[1] % 5 or row["missing_ranks"])
    )
    for daemon in cluster.daemons.values():
        written = Counter((row["attempt"], row["step"], row["revision"]) for row in daemon.lines("job"))
        assert max(written.values()) == 1, written.most_common(1)
        for table in ROW_KEYS:
            daemon.run("job").rows(table)
    return len(rows)


def run(folder, seed, faults):
    generator, down, kinds = random.Random(seed), [], Counter()
    with Cluster(folder, TRAINVITALS_WAIT_SECONDS="0.5") as cluster:
        launches = [Launch(cluster, folder, 1, 1)]
        try:
            for _ in range(faults):
                time.sleep(generator.uniform(0, 0.7))
                kinds[_strike(cluster, launches, folder, generator, down)] += 1
        finally:
            launches[-1].end()
        for name in down:
            cluster.start(name)
        for cable in cluster.cables:
            cable.is_cut = False
        nodes = [cluster.daemons[number] for number in range(2)]
        eventually(lambda: not list(folder.rglob("*.ring")))
        time.sleep(1)
        eventually(lambda: all(node.metric("backlog_bytes") == 0 for node in nodes), 120)
        logs = "".join(path.read_text() for path in folder.rglob("daemon-*.log"))
        assert "Traceback" not in logs, logs[logs.find("Traceback") :][:3000]
        steps = _check(cluster, launches)
    sends = sorted(
        itertools.chain(*(launch.sent(rank).values() for launch in launches for rank in range(WORLD)))
    )
    return {
        "steps": steps,
        "launches": len(launches),
        "faults": dict(kinds),
        "longest send, s": round(sends[-1], 4),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tv") as name:
        print(run(Path(name), options.seed, options.faults))
