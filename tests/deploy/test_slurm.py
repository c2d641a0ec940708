"""The batch script, under stand-ins for srun and scontrol that put two nodes on loopback."""

import pytest

from tests.deploy.sandbox import SPIKING, assert_spike_is_archived
from tests.support.processes import ROOT, eventually

USER = 1500
JOB = {
    "SLURM_JOB_ID": "77",
    "SLURM_JOB_NAME": "train",
    "SLURM_JOB_NUM_NODES": "2",
    "SLURM_JOB_NODELIST": "n[1-2]",
}
SRUN = """\
while [[ $1 == --* ]]; do shift; done
SLURM_NODEID=1 "$@" &
SLURM_NODEID=0 "$@" && wait $!
"""

pytestmark = pytest.mark.wide


@pytest.fixture
def submit(sandbox):
    sandbox.add_program("scontrol", "printf 'n1\\nn2\\n'")
    sandbox.add_host("n1", "127.0.0.1")

    def submit(srun):
        sandbox.add_program("srun", srun)
        work, targets = (sandbox.volume(0o700, USER, USER) for _ in range(2))
        script = (ROOT / "deploy/slurm/train.sbatch").read_text()
        variables = JOB | {"PROMETHEUS_TARGETS": "/targets", "USER": "trainer"}
        mounts = {"/job": work, "/targets": targets}
        command = ["bash", "-c", script, "sbatch", "train.py", *SPIKING]
        return sandbox.start(command, USER, [USER], mounts, variables), work, targets

    return submit


def test_two_nodes_make_one_archive(sandbox, submit):
    job, work, targets = submit(SRUN)
    job.listens()
    (target,) = eventually(lambda: list(targets.iterdir()))
    assert "trainvitals_nodes_connected" in sandbox.fetch(
        f"http://{target.read_text().split(chr(34))[1]}/metrics"
    )
    job.succeeds()

    assert_spike_is_archived(work / "vitals/train-77", ranks=2)
    assert [*work.glob(".trainvitals-keys-*"), *targets.iterdir()] == []


def test_job_keeps_the_trainings_status(submit):
    job, _, targets = submit("exit 3")
    assert job.wait(60) == 3
    assert list(targets.iterdir()) == []
