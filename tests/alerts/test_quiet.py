"""What looks like a fault between ranks, and is none."""

import platform
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from tests.support.ranks import identity
from trainvitals.protocol.frames import Phases, Place, StepFrame
from trainvitals.protocol.process import look_at
from trainvitals.protocol.ring import Activity
from trainvitals_daemon.detectors.hang import find_hang
from trainvitals_daemon.detectors.presence import Ending, Presence
from trainvitals_daemon.detectors.rank_lost import find_lost
from trainvitals_daemon.detectors.straggler import Straggler
from trainvitals_daemon.ingest.vigil import Vigil
from trainvitals_daemon.merge.partial import RankFrame
from trainvitals_daemon.merge.scalars import RankStep
from trainvitals_daemon.merge.step import MergedStep

FORWARD = Activity(7, "forward")
LINUX = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def hang(*ranks):
    return find_hang(ranks, True, 20, 1)


def test_time_for_which_the_daemon_was_suspended_too_is_no_hang():
    vigil = Vigil(SimpleNamespace(activity=FORWARD), 0)
    seen = [vigil.presence(0, False, None, now) for now in (1, *range(3600, 4000))]
    assert (hang(seen[1]), hang(seen[-1]).culprit.rank) == (None, 0)


def test_rank_that_is_resumed_a_moment_after_the_others_is_no_hang():
    stopped = Presence(1, FORWARD, stopped_seconds=3600)
    assert hang(Presence(0, FORWARD, awake_seconds=0.5), stopped) is None
    assert hang(Presence(0, FORWARD, awake_seconds=6), stopped).culprit.rank == 1


@pytest.mark.parametrize(
    ("own", "other", "error", "is_lost"),
    [
        (Activity(6, "between"), Activity(7, "backward", waiting=True), "RuntimeError", True),
        (Activity(6, "between"), Activity(6, "between", waiting=True), "RuntimeError", False),
        (Activity(6, "between"), Activity(7, "forward"), "OSError", False),
        (Activity(6, "between"), Activity(90, "backward", waiting=True), "RuntimeError", False),
        (Activity(7, "forward", waiting=True), Activity(7, "backward", waiting=True), "RuntimeError", False),
    ],
)
def test_exit_is_a_loss_only_if_it_is_why_another_failed(own, other, error, is_lost):
    ranks = [Presence(0, own, ending=Ending(0, True)), Presence(1, other, ending=Ending(1, True, error))]
    assert (find_lost(ranks, True, 60) is not None) == is_lost


@pytest.mark.skipif(LINUX < (6, 15), reason="the kernel forgets the status")
def test_status_of_a_rank_whose_parent_reaped_it_first():
    callbacks, thread = [], threading.Thread()
    thread.start()
    ring = SimpleNamespace(
        activity=FORWARD, writer_is_alive=lambda: True, watch=lambda it: callbacks.append(it) or thread
    )
    vigil = Vigil(ring, 0)
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as child:
        vigil.meet(identity(pid=child.pid, started=look_at(child.pid).started))
        child.terminate()
        child.wait()
    callbacks[0]()
    assert vigil.presence(0, True, None, 1).ending.code == -15


@pytest.mark.parametrize(("tokens", "is_straggler"), [(1000, True), (2000, False), (None, True)])
def test_longer_batch_is_no_straggler(tokens, is_straggler):
    def rank(number, step, seconds, tokens):
        frame = StepFrame("0" * 16, step, step, 0, skipped=False, phases=Phases(0, seconds, seconds, 0, 0))
        item = RankFrame(frame, identity(number, 2), Place(device="cuda"), None)
        return RankStep([item], 1.0, False, tokens, 1.0)

    detector = Straggler()
    for step in range(1, 6):
        ranks = [rank(0, step, 0.2, 1000), rank(1, step, 0.4, tokens)]
        finding = detector.judge(MergedStep({"step": step}, ranks=ranks), False)
    assert (finding is not None) == is_straggler
