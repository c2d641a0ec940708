"""A real HSDP job on two nodes. Each has its own network namespace where this user may make one."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.jobs.reference import expected
from tests.support.cluster import Cable
from tests.support.expect import assert_steps, assert_tensors
from tests.support.lab import Outcome
from tests.support.processes import COMMAND, DaemonProcess, environment, eventually, free_port, trainvitals

STEPS = 40
# Each rank waits after steps 5 and 35 until a file of that name exists.
JOB = f"""
import itertools, os, time, torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from tests.jobs.gpt import train
steps = itertools.count(1)
def pause(*_):
    step = next(steps)
    while step in (5, 35) and not os.path.exists(str(step)):
        time.sleep(0.02)
register_optimizer_step_post_hook(pause)
dist.init_process_group("gloo")
train("hsdp", micro_batches=[1] * {STEPS})
dist.barrier()
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextlib.contextmanager
def namespaces():
    """The job's own traffic has one link, and the daemons' another."""
    names = [f"tv{os.getpid()}-{node}" for node in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
            ip("-n", name, "link", "set", "lo", "up")
        for net, link in enumerate(("job", "vitals")):
            ip("-n", names[0], "link", "add", link, "type", "veth", "peer", "name", link, "netns", names[1])
            for node, name in enumerate(names):
                ip("-n", name, "address", "add", f"10.99.{net}.{node + 1}/24", "dev", link)
                ip("-n", name, "link", "set", link, "up")
        yield SimpleNamespace(
            on=[["ip", "netns", "exec", name] for name in names],
            listen="tcp://10.99.1.1:9878",
            upstream="tcp://10.99.1.1:9878",
            variables={"MASTER_ADDR": "10.99.0.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "job"},
            switch=lambda state: ip("-n", names[1], "link", "set", "vitals", state),
        )


@contextlib.contextmanager
def loopback():
    port = free_port()
    with contextlib.closing(Cable(port)) as cable:
        yield SimpleNamespace(
            on=[[], []],
            listen=f"tcp://127.0.0.1:{port}",
            upstream=cable.address,
            variables={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())},
            switch=lambda state: setattr(cable, "is_cut", state == "down"),
        )


@pytest.mark.wide
def test_root_gets_the_single_process_values_through_a_cut_link(folder):
    with contextlib.ExitStack() as stack:
        try:
            network = stack.enter_context(namespaces())
        except (OSError, subprocess.CalledProcessError):
            network = stack.enter_context(loopback())
        print("listening on", network.listen)
        trainvitals("keygen", folder / "keys")
        daemons = []
        for name, node, link in (("root", 0, "--listen"), ("0", 0, "--upstream"), ("1", 1, "--upstream")):
            (folder / name).mkdir()
            flags = [link, network.upstream if node else network.listen, "--keys", folder / "keys"]
            command = [*network.on[node], *COMMAND]
            daemons.append(
                DaemonProcess(folder / name, command=command, flags=flags, TRAINVITALS_WAIT_SECONDS="1")
            )
            stack.callback(daemons[-1].kill)
        root, ranks = daemons[0], []
        for rank in range(4):
            # A node holds both replicas of one shard, so neither has the whole of any gradient.
            variables = {"RANK": str(rank), "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "TRAINVITALS": "1"}
            variables |= {"TRAINVITALS_ENDPOINT": daemons[1 + rank % 2].endpoint, "TRAINVITALS_INTERVAL": "1"}
            variables = environment(TRAINVITALS_RUN="job", **network.variables | variables)
            ranks.append(
                subprocess.Popen(
                    [*network.on[rank % 2], sys.executable, "-c", JOB], env=variables, cwd=folder
                )
            )
            stack.callback(ranks[-1].kill)

        def missing_at(step):
            rows = root.lines("job")
            return next((row["missing_ranks"] for row in reversed(rows) if row["step"] == step), None)

        eventually(lambda: missing_at(5) == [], 180)
        network.switch("down")
        (folder / "5").touch()
        eventually(lambda: missing_at(35) == [1, 3], 120)
        network.switch("up")
        (folder / "35").touch()
        assert [rank.wait(120) for rank in ranks] == [0] * 4
        attempts = eventually(lambda: [it for it in root.status().attempts if it.finished], 120)

        job, reference = Outcome([], [], attempts), expected(data_ranks=4, micro_batches=[1] * STEPS)
        assert_steps(job, reference)
        assert_tensors(job.tensors(), reference["tensors"], 1e-3)
        assert all(row["effective_rank"] for row in job.run.rows("collapse"))
        assert (job.alerts, attempts[0].frames_lost) == ([], 0)
        assert {row["grad_norm"] for row in daemons[2].run("job").rows("steps")} == {None}
