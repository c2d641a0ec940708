"""The product as a user meets it: real launchers, scripts and commands."""

import io
import re
import signal
import subprocess
import sys

import matplotlib.image
import pandas as pd
import pytest
from msgspec.structs import replace

from tests.support.processes import COMMAND, ROOT, environment, eventually, execute, torchrun, trainvitals
from tests.support.ranks import Rank
from trainvitals.protocol import endpoint, settings
from trainvitals.protocol.ring import Activity
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.cli.launch import launch

JOB = "from tests.jobs.gpt import train; print(train(micro_batches=[1] * 3)['state'])"


def table(run, name):
    return pd.read_csv(io.StringIO(trainvitals("export", run, "--table", name).stdout))


def own_daemon(folder):
    return [
        "--endpoint",
        f"ipc://{folder}/own.sock",
        "--archive",
        folder / "vitals",
        "--metrics",
        "127.0.0.1:0",
    ]


@pytest.mark.parametrize("layout", [[], ["--fsdp"]], ids=["ddp", "fsdp2"])
def test_unchanged_script_under_run(folder, layout):
    script = [*torchrun(2), ROOT / "examples/train.py", "--spike-at=25", *layout]
    done = trainvitals("run", "--name", "job", *own_daemon(folder), "--", *script)
    returned = [float(norm) for norm in re.findall(r"grad_norm (\S+)", done.stdout)]
    steps, alerts = table(folder / "vitals/job", "steps"), table(folder / "vitals/job", "alerts")

    assert len(returned) == 40
    assert steps["grad_norm"].tolist() == pytest.approx(returned, rel=1e-4)
    assert steps["reported_grad_norm"].tolist() == pytest.approx(returned, rel=1e-6)
    assert (steps["tokens_per_second"] * steps["step_seconds"]).tolist() == pytest.approx([2 * 8 * 32] * 40)
    assert alerts[["kind", "severity", "step", "end_step"]].to_numpy().tolist() == [
        ["grad_spike", "critical", 25, 25]
    ]
    assert "CRITICAL grad_spike at step 25" in done.stderr
    assert not list(folder.glob("*.ring"))


def test_same_bits_on_off_and_without_a_daemon(daemon, folder):
    def state(**variables):
        done = execute(sys.executable, "-W", "error", "-c", JOB, **variables)
        assert done.stderr == ""
        return done.stdout

    off = state()
    assert state(TRAINVITALS="On", TRAINVITALS_ENDPOINT=daemon.endpoint) == off
    assert state(TRAINVITALS="true", TRAINVITALS_ENDPOINT=f"ipc://{folder}/nobody.sock") == off
    eventually(lambda: daemon.metric("step") == 3)


def test_nothing_of_ours_loads_unless_asked_and_sitecustomize_still_runs(folder):
    (folder / "sitecustomize.py").write_text("print('customised')")
    show = "import sys; print(sorted(m for m in sys.modules if m.startswith(('trainv', 'torch', 'zmq'))))"
    assert execute(sys.executable, "-c", show).stdout == "[]\n"
    assert execute(sys.executable, "-c", show, TRAINVITALS="0").stdout == "[]\n"
    on = execute(sys.executable, "-c", show, TRAINVITALS="1", PYTHONPATH=str(folder))
    assert on.stdout == "customised\n['trainvitals', 'trainvitals.imports', 'trainvitals.startup']\n"


@pytest.mark.parametrize(
    "variables", [{"TRAINVITALS": "1", "TRAINVITALS_INTERVAL": "x"}, {"TRAINVITALS": "yes"}], ids=str
)
def test_bad_setting_in_a_trainer_is_one_message(variables):
    done = execute(sys.executable, "-c", JOB, **variables)
    key, value = list(variables.items())[-1]
    assert re.fullmatch(f"trainvitals: bad setting {key}='{value}'.* The probe is off.\n", done.stderr)


def test_run_uses_a_daemon_that_is_up_and_passes_the_status_on(daemon):
    job = [sys.executable, "-c", f"{JOB}; raise SystemExit(3)"]
    done = trainvitals("run", "--endpoint", daemon.endpoint, "--name", "job", "--", *job, check=False)

    assert done.returncode == 3
    assert len(daemon.run("job").rows("steps")) == 3
    assert "3 steps on 1 rank" in done.stderr


def test_run_does_not_lose_its_own_settings_for_alerts_to_a_daemon_that_is_up(
    daemon, folder, monkeypatch, capfd
):
    monkeypatch.setattr(endpoint, "private_folder", lambda: folder)
    load = settings.load
    monkeypatch.setattr(
        settings, "load", lambda *it: replace(load(*it), endpoint=daemon.endpoint, metrics="127.0.0.1:0")
    )
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(folder)
    for seconds, flags, words in (
        ("20", {}, ""),
        ("2", {}, "metrics at"),
        ("2", {"endpoint": daemon.endpoint}, "keeps its own hang_seconds"),
    ):
        launch(["true"], None, {"hang_seconds": seconds, **flags})
        said = capfd.readouterr().err
        assert words in said if words else not said


def test_doctor_names_open_incidents_and_rules_that_read_nothing(start_daemon, folder):
    rules = (("typo", "grad_nrom"), ("sound", "grad_norm"))
    text = "".join(
        f'[[rules]]\nname = "{name}"\nsignal = "steps"\nstatistic = "{column}"\nbelow = 0\n'
        for name, column in rules
    )
    (folder / "rules.toml").write_text(text)
    daemon = start_daemon(TRAINVITALS_CONFIG=str(folder / "rules.toml"))
    rank = Rank(daemon.endpoint)
    for step in range(1, 13):
        rank.step(step, loss=float("nan") if step == 12 else 2.0)
    eventually(lambda: daemon.metric("step") == 12)
    report = trainvitals("doctor", "--endpoint", daemon.endpoint).stdout
    rank.close()

    assert "open: CRITICAL nonfinite at step 12" in report
    assert re.findall(r"rule (\w+) has found no", report) == ["typo"]


def test_killed_trainer_leaves_its_last_step(folder):
    job = [sys.executable, "-c", f"{JOB}; import os; os.kill(os.getpid(), 9)"]
    done = trainvitals("run", "--name", "job", *own_daemon(folder), "--", *job, check=False)
    assert (done.returncode, len(Run(folder / "vitals/job").rows("steps"))) == (137, 3)


def test_run_forwards_signals(folder):
    job = "import signal, sys; signal.signal(15, lambda *_: sys.exit(42)); print(flush=True); signal.pause()"
    command = [*COMMAND, "run", *own_daemon(folder), "--", sys.executable, "-c", job]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        run.stdout.readline()
        run.send_signal(signal.SIGTERM)
        assert run.wait() == 42
        assert "no training step arrived" in run.stderr.read()


def test_run_names_a_command_that_does_not_exist(folder):
    done = trainvitals("run", *own_daemon(folder), "--", "no-such-command", check=False)
    assert (done.returncode, "cannot run no-such-command" in done.stderr) == (127, True)


def test_doctor_says_what_is_missing(start_daemon, folder):
    address = f"ipc://{folder}/d.sock"
    rank = Rank(address)
    rank.step(7)
    rank.link.ring.mark(Activity(8, "backward"))
    without = trainvitals("doctor", "--endpoint", address, check=False)
    assert without.returncode == 1
    assert "FAIL no daemon answers" in without.stdout
    assert "rings there hold steps" in without.stdout

    daemon = start_daemon()
    eventually(lambda: daemon.metric("step"))
    report = trainvitals("doctor", "--endpoint", address, TRAINVITALS="1").stdout
    assert "rank 0 at step 8, host in phase 'backward'" in report


@pytest.mark.parametrize("norms", [[(3.0, 4.0)], [(float("nan"), 0.0)] * 3], ids=["one step", "all NaN"])
def test_plot_copes_with_little_data_and_odd_names(daemon, folder, norms):
    rank = Rank(daemon.endpoint, run=r"$\oops{$")
    for step, each in enumerate(norms, 1):
        rank.step(step, each, loss=each[0])
    rank.close()
    daemon.stop()
    (folder / "mine.png").write_text("mine")
    done = trainvitals("plot", next(daemon.archive.iterdir()), "-o", folder, PYTHONWARNINGS="error")

    assert matplotlib.image.imread(done.stdout.splitlines()[0]).std() > 0
    assert (folder / "mine.png").read_text() == "mine"


def test_demo_finds_its_poisoned_batch(folder):
    done = trainvitals(
        "demo", "--metrics", "127.0.0.1:0", cwd=folder, TRAINVITALS_ENDPOINT=f"ipc://{folder}/d.sock"
    )
    (run,) = (folder / "vitals").iterdir()

    assert [(row["kind"], row["step"]) for row in Run(run).rows("alerts")] == [("grad_spike", 150)]
    assert str(run / "figures") in done.stderr
    assert {"training.png", "gradients.png", "activations.png"} <= {
        path.name for path in (run / "figures").iterdir()
    }
