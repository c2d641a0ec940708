"""Faults within one rank, pauses that are no fault, users' rules, and the way to a real Alertmanager."""

import re
import sys

import numpy as np
import pytest

from tests.jobs.faults import AT
from tests.support.alertmanager import Receiver, real_alertmanager
from tests.support.lab import Lab
from tests.support.processes import eventually, execute, torchrun, trainvitals
from tests.support.ranks import Rank
from trainvitals.protocol import frames
from trainvitals_daemon.archive.reader import Run


def summary(job, *columns):
    return [tuple(alert[column] for column in ("kind", *columns)) for alert in job.alerts]


@pytest.fixture(scope="module")
def impatient():
    """Its daemon calls an idle half second within a step a hang, and 7.5 s in the script's own code."""
    with Lab.temporary(TRAINVITALS_HANG_SECONDS="0.5") as lab:
        yield lab


def test_rank_stuck_within_a_step_hangs_and_recovers(impatient):
    job = impatient.probed(
        "faults.train", 2, fault="deadlock", phase="forward", culprit=1, pause=4, steps=150
    )

    assert summary(job, "step", "end_step", "rank", "phase") == [("hang", AT, AT, 1, "forward")]
    assert re.fullmatch(
        r"rank 1 has made no progress for \d s in the forward of step 12; rank 0 is waiting",
        job.alerts[0]["message"],
    )


def test_a_symptom_whose_signal_is_off_again_does_not_keep_its_incident_open(daemon):
    rank = Rank(daemon.endpoint)
    rank.entries.append(frames.Entry("attention", "layers.0.attn", 0, shards=0))
    logits = [frames.Vector(2, frames.pack_floats(np.array([5000.0, 5000, 1, 1, 1, 1])))]
    for step in range(1, 101):
        deeper = {"vectors": logits, "signals": ["grad", "attention"]} if 41 <= step <= 45 else {}
        rank.step(step, (3000.0, 4000.0) if step in (40, 80) else (3.0, 4.0), **deeper)
    rank.close()
    eventually(lambda: any(it.finished for it in daemon.status().attempts))

    found = [(it["step"], it["end_step"], it["symptoms"]) for it in daemon.run("job").rows("alerts")]
    assert found == [(40, 45, ["attention_logit_growth"]), (80, 80, [])]


def test_overflow_that_skips_every_step_pages_once(lab):
    job = lab.probed("faults.drifts", fault="overflow")
    assert summary(job, "step", "symptoms") == [("activation_growth", 40, ["skipped_steps"])]


def test_fault_after_set_step_is_in_that_step(lab):
    job = lab.probed("faults.numbers_then_fails", dies=True)
    assert summary(job, "step", "phase", "last_healthy_step") == [("rank_lost", 3, "data", 2)]


def test_collapsed_router_keeps_its_counts_through_a_new_survey(lab):
    job = lab.probed("faults.collapses_unseen")
    assert [row["counts"] for row in job.run.rows("experts")][3:] == [[0, 0, 32, 32]] * 3


def test_evaluation_checkpoint_and_compilation_are_no_hang(impatient):
    assert impatient.probed("faults.train", 2, fault="chores", pause=8, steps=AT + 2).alerts == []
    assert impatient.probed("faults.recompiles", 2, pause=3).alerts == []


@pytest.mark.parametrize(
    ("fault", "kind", "name"),
    [
        ("growth", "activation_growth", "layers.2"),
        ("logits", "attention_logit_growth", "layers.2.attn"),
        ("collapse", "representation_collapse", "layers.2.mlp"),
    ],
)
def test_fault_within_a_block(lab, fault, kind, name):
    job = lab.probed("faults.drifts", 1, {"SIGNALS": "default,attention"}, fault=fault)
    assert summary(job, "severity", "step", "name") == [(kind, "critical", 40, name)]


@pytest.mark.parametrize(
    ("with_state", "numbered", "expected"),
    [(True, True, []), (False, True, [("critical", 41)]), (False, False, [("warning", 1)])],
)
def test_resume_without_optimizer_state(lab, folder, with_state, numbered, expected):
    options = {"checkpoint": str(folder / "saved"), "with_state": with_state, "numbered": numbered}
    lab.probed("faults.resumed", 1, {"RUN": folder.name}, first_step=1, steps=40, **options)
    job = lab.probed("faults.resumed", 1, {"RUN": folder.name}, first_step=41, steps=12, **options)
    assert summary(job, "severity", "step") == [("optimizer_reset", *it) for it in expected]


def test_starting_over_is_no_reset(lab, folder):
    options = {"checkpoint": str(folder / "saved"), "with_state": False, "numbered": False, "first_step": 1}
    lab.probed("faults.resumed", 1, {"RUN": folder.name}, steps=40, **options)
    assert lab.probed("faults.resumed", 1, {"RUN": folder.name}, steps=3, **options).alerts == []


RULES = """
silence = ["Activation-Growth:38-45"]

[[rules]]
name = "Loud block"
Signal = "activation"
glob = "layers.[23]"
statistic = "RMS"
ratio = 50
severity = "Critical"
in-a-row = 3

[[rules]]
name = "low_rank"
signal = "collapse"
glob = "layers.0.*"
statistic = "effective_rank"
below = 2

[[rules]]
name = "loss_limit"
signal = "steps"
statistic = "loss"
above = 1
"""


def test_rules_and_a_silence_in_the_jobs_own_settings(lab, folder):
    (folder / "job.toml").write_text(RULES)
    job = lab.probed(
        "faults.drifts", 1, {"CONFIG": str(folder / "job.toml"), "INTERVAL": "10"}, fault="growth"
    )

    assert summary(job, "severity", "step", "raised_step") == [
        ("loss_limit", "warning", 1, 1),
        ("loud_block", "critical", 40, 42),
    ]
    assert re.fullmatch(
        r"at step 42, activation rms of layers\.[23] is \S+, 30\dx the usual", job.alerts[1]["message"]
    )
    assert lab.daemon.metric("incidents_total", run=job.run.name, kind="loud_block", severity="critical") == 1


def test_set_silences_a_live_run(daemon):
    rank = Rank(daemon.endpoint)
    for step in range(1, 61):
        if step == 20:
            eventually(lambda: daemon.metric("step") == 19)
            trainvitals("set", "silence=grad_spike:25-30", "--endpoint", daemon.endpoint)
            refused = trainvitals("set", "silence=gradspike", "--endpoint", daemon.endpoint, check=False)
        rank.step(step, (3e3 if step in (27, 55) else 3.0, 4.0))
    rank.close()
    daemon.stop()

    assert [row["step"] for row in daemon.run("job").rows("alerts")] == [55]
    assert "did you mean grad_spike" in refused.stderr


@pytest.mark.wide
def test_real_alertmanager_and_a_webhook_hear_of_a_spike_and_its_end(start_daemon, folder):
    with real_alertmanager(folder) as manager, Receiver() as webhook, Receiver() as dead:
        dead.answering.clear()
        daemon = start_daemon(
            TRAINVITALS_ALERTMANAGER=manager.url, TRAINVITALS_WEBHOOK=f"{dead.url}, {webhook.url}"
        )
        job = (
            "from tests.jobs.faults import train; train('single', 'x10000', 'backward', culprit=0, steps=30)"
        )
        done = execute(
            sys.executable,
            "-c",
            job,
            TRAINVITALS="1",
            TRAINVITALS_ENDPOINT=daemon.endpoint,
            TRAINVITALS_RUN="job",
        )

        (alert,) = eventually(lambda: manager.notified("firing"))[:1]
        assert (alert["labels"]["kind"], alert["annotations"]["name"]) == ("grad_spike", "layers.2")
        assert f"trainvitals: CRITICAL grad_spike at step {AT}" in done.stderr
        assert len(eventually(lambda: daemon.run("job").rows("steps")[29:])) == 1
        eventually(lambda: [body["change"] for body in webhook.bodies] == ["raised", "ended"])
        assert daemon.metric("notifications_total", receiver="webhook", outcome="delivered") == 2
        assert eventually(lambda: manager.notified("resolved"), 90)[0]["labels"] == alert["labels"]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("fault", "culprit", "kinds"), [("kill", 1, ["rank_lost"]), ("terminate", "all", [])]
)
def test_under_torchrun_a_killed_rank_is_lost_and_a_cancelled_job_is_not(folder, fault, culprit, kinds):
    (folder / "job.py").write_text(
        "import torch.distributed as dist; from tests.jobs.faults import train\n"
        "dist.init_process_group('gloo')\n"
        f"train('ddp', '{fault}', 'data', {'dist.get_rank()' if culprit == 'all' else culprit})"
    )
    own = [
        "--name",
        "job",
        "--endpoint",
        f"ipc://{folder}/d.sock",
        "--archive",
        folder,
        "--metrics",
        "127.0.0.1:0",
    ]
    done = trainvitals("run", *own, "--", *torchrun(2), folder / "job.py", check=False)

    alerts = Run(folder / "job").rows("alerts")
    assert (done.returncode, [(row["kind"], row["rank"]) for row in alerts]) == (
        1,
        [(kind, 1) for kind in kinds],
    )
