"""`trainvitals run` on each of two nodes."""

import contextlib
import subprocess
import sys

from tests.support.processes import COMMAND, environment, eventually, free_port
from trainvitals_daemon.archive.reader import Run

# The root's rank speaks only once the other node's steps are there, and the other ends once it has the alert.
JOB = """
import math, os, sys
from pathlib import Path
from tests.support.processes import eventually
from tests.support.ranks import Rank
number, variables = int(sys.argv[1]), os.environ
eventually(lambda: number or Path("../0/vitals/job").exists())
ticket = variables["TRAINVITALS_TICKET"]
rank = Rank(variables["TRAINVITALS_ENDPOINT"], number, 2, local_world_size=1, ticket=ticket)
for step in range(1, 6):
    rank.step(step, loss=math.nan if step == 5 else 1.0)
eventually(lambda: rank.link.listen() or rank.link.incidents)
rank.close()
"""


def test_root_that_starts_late_sums_up_the_job_and_the_node_keeps_nothing(folder):
    address, runs = f"tcp://127.0.0.1:{free_port()}", {}
    with contextlib.ExitStack() as stack:
        for node, link in (("1", "--upstream"), ("0", "--listen")):
            (folder / node).mkdir()
            flags = [link, address, "--endpoint", f"ipc://{folder}/{node}/d.sock", "--metrics", "127.0.0.1:0"]
            command = [*COMMAND, "run", *flags, "--", sys.executable, "-c", JOB, node]
            runs[node] = subprocess.Popen(
                command, cwd=folder / node, env=environment(), stderr=subprocess.PIPE, text=True
            )
            stack.callback(runs[node].terminate)
            eventually((folder / "1/vitals/job").exists)
        said = {node: run.communicate(timeout=90)[1] for node, run in runs.items()}

    assert "job, attempt 1: 5 steps on 2 ranks" in said["0"]
    assert [text.count("CRITICAL nonfinite") > 0 for text in said.values()] == [True, True]
    assert [row["missing_ranks"] for row in Run(folder / "0/vitals/job").rows("steps")] == [[]] * 5
    assert not (folder / "1/vitals/.backlog").exists()
