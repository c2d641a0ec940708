import re
import shlex
import shutil
import subprocess

import pytest

from tests.support.processes import COMMAND, ROOT, environment, eventually, trainvitals
from tests.support.ranks import Rank
from trainvitals.protocol.ring import Activity


def test_one_screen_of_a_source(spiky, append):
    row = {"step": 5010, "signal": "grad", "count": 4, "nonfinite": 0}
    append(spiky, tensors=[row | {"name": "layers.0.weight", "layer": "layers.0", "norm": 5 * 0.5**0.5}])
    append(spiky, ranks=[{"step": 5000, "rank": rank, "forward_seconds": 1 + rank} for rank in (0, 1)])
    screen = trainvitals("top", spiky).stdout
    assert re.search(r"layers\.0 +Gradient norm +5010 +3\.536 +5x", screen)
    assert re.findall(r"(?m)^ +(\d) +5000 +(\S+) *$", screen) == [("1", "2.000"), ("0", "1.000")]
    assert ("Open incidents: 1" in screen, "[bold red]" in screen, "\x1b" in screen) == (True, True, False)


def test_a_log_and_nothing_at_all(folder):
    assert "steps " in trainvitals("top", ROOT / "tests/importers/samples/steps.csv").stdout
    assert "No live run" in trainvitals("top", "--endpoint", f"ipc://{folder}/none", cwd=folder).stdout


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not on PATH")
def test_in_a_terminal_beside_a_running_job(daemon, folder):
    def tmux(*arguments):
        command = ["tmux", "-u", "-S", folder / "tmux", *arguments]
        variables = environment(TRAINVITALS_ENDPOINT=daemon.endpoint)
        return subprocess.run(command, env=variables, capture_output=True, text=True, check=True).stdout

    def shows(pattern):
        return eventually(lambda: re.search(pattern, tmux("capture-pane", "-p")), 30)

    first, second = Rank(daemon.endpoint, run="first"), Rank(daemon.endpoint, run="second")
    first.step(1, loss=2.5)
    eventually(lambda: daemon.status().attempts)
    second.step(1, loss=float("nan"))
    script = f"{shlex.join(COMMAND)} top --every 0.2; echo status $?; stty -a | grep -o '.icanon'; sleep 60"
    tmux("new-session", "-d", "-x", "110", "-y", "24", "-c", "/", script)
    try:
        shows(r"first \(live\) +1 +2\.5")
        first.step(2, loss=1.25)
        first.link.ring.mark(Activity(3, "backward"))
        shows(r"(?s)first \(live\) +2 +1\.25.*3 backward")
        tmux("send-keys", "Down")
        shows("CRITICAL nonfinite at step 1")
        tmux("send-keys", "Up", "q")
        shows("status 0\n icanon")
    finally:
        tmux("kill-server")


def test_a_daemons_ended_run_is_shown_from_any_folder(daemon):
    rank = Rank(daemon.endpoint, run="over")
    rank.step(1, loss=2.5)
    rank.close()
    eventually(lambda: [attempt for attempt in daemon.status().attempts if attempt.finished])
    assert re.search(r"over +1 +2\.5", trainvitals("top", "--endpoint", daemon.endpoint, cwd="/").stdout)
