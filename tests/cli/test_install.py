"""The built wheel, in an environment of its own that has no torch."""

import sys

import pytest

from tests.support.processes import ROOT, eventually, execute
from tests.support.ranks import Rank


@pytest.mark.wide
def test_wheel_serves_without_torch(start_daemon, folder):
    execute(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    execute(sys.executable, "-m", "venv", folder / "env")
    python, command = folder / "env/bin/python", folder / "env/bin/trainvitals"
    execute(python, "-m", "pip", "install", "--no-compile", *folder.glob("*.whl"), PYTHONPATH="")
    assert execute(python, "-c", "import torch", check=False).returncode == 1

    daemon = start_daemon(command=[command], PYTHONPATH="")
    Rank(daemon.endpoint).step(1)
    eventually(lambda: daemon.metric("grad_norm") == 5)
    assert "starts the probe" in execute(command, "doctor", "--endpoint", daemon.endpoint).stdout
    assert daemon.stop() == 0
    assert "training.png" in execute(command, "plot", daemon.archive / "job").stdout
    demo = execute(command, "demo", cwd=folder, check=False)
    assert (demo.returncode, "pip install torch" in demo.stderr) == (1, True)
