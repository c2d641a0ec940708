"""Real jobs on four ranks, with default settings: each fault is traced, and without one nothing is raised."""

import re

import pytest

from tests.jobs.faults import AT, DELAY
from tests.support.expect import assert_unharmed

wide = pytest.mark.wide
DEFAULTS = {"INTERVAL": "10"}
LAYOUTS = ["ddp", pytest.param("fsdp2", marks=wide)]


def run(lab, layout, ranks=4, settings=DEFAULTS, **job):
    return lab.probed("faults.train", ranks, settings, layout=layout, **job)


def assert_alert(job, **columns):
    (alert,) = job.alerts
    assert {name: alert[name] for name in columns} == columns, alert
    return alert


@pytest.mark.parametrize(
    "layout",
    ["ddp", "fsdp2", pytest.param("hsdp", marks=wide), pytest.param("fsdp2_and_tensor_parallel", marks=wide)],
)
def test_healthy_job_raises_nothing(lab, layout):
    job = run(lab, layout, routed=layout in ("ddp", "fsdp2"), steps=30)

    assert job.alerts == []
    for row in job.run.rows("ranks"):
        phases = [row[f"{name}_seconds"] for name in ("data", "forward", "backward", "optimizer", "waiting")]
        assert (sum(phases), min(phases) > 0) == (pytest.approx(row["step_seconds"]), True)
        assert row["peak_memory_bytes"] > 50e6


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    ("fault", "phase", "kind"),
    [("nan", "forward", "nonfinite"), ("nan", "backward", "nonfinite"), ("x10000", "backward", "grad_spike")],
)
def test_numerical_fault_is_traced_to_its_rank_block_and_micro_batch(lab, layout, fault, phase, kind):
    job = run(lab, layout, fault=fault, phase=phase, parts=2, steps=AT + 2)

    samples = [1000 * AT + 2, 1000 * AT + 12]
    where = {"rank": 2, "name": "layers.2", "phase": phase, "micro_batch": 1, "sample_ids": samples}
    assert_alert(job, kind=kind, severity="critical", step=AT, last_healthy_step=AT - 1, **where)


def test_bad_batch_is_named_with_its_samples_and_turns_deeper_signals_on(lab):
    options = {"fault": "batch", "steps": 26}
    job = run(lab, "ddp", **options)

    alert = assert_alert(
        job, kind="grad_spike", step=AT, end_step=AT, rank=2, phase="forward", symptoms=["loss_spike"]
    )
    assert re.search(f"rank 2's batch stands out.*sample_ids {1000 * AT + 2}", alert["message"])
    assert next(iter(alert["shares"])) in alert["name"]
    assert sum(alert["shares"].values()) <= 1.001
    assert {key[0] for key in job.tensors()} >= set(range(AT - 5, AT + 6))
    deeper = sorted({key[0] for key in job.tensors("grad_local")})
    assert deeper == sorted({row["step"] for row in job.run.rows("attention")})
    assert deeper == list(range(AT + 2, AT + 7))
    assert [log.count(f"trainvitals: CRITICAL grad_spike at step {AT}") for log in job.logs] == [1, 0, 0, 0]
    for result in job.results:
        assert (result["heard"][AT - 1], [row["kind"] for row in result["heard"][AT + 2]]) == (
            [],
            ["grad_spike"],
        )
    assert_unharmed(job, lab.bare("faults.train", 4, layout="ddp", **options))


def test_one_flipped_bit_in_a_replica(lab):
    job = run(lab, "ddp", fault="flip", steps=21)
    where = {"rank": 2, "name": "layers.2.mlp.up.weight", "last_healthy_step": 10}
    assert_alert(job, kind="replica_divergence", severity="critical", step=20, **where)


@wide
@pytest.mark.parametrize(
    ("layout", "bit", "rank"), [("replicated_fsdp2", 0, 2), ("hsdp", 25, 2), ("hsdp", 0, None)]
)
def test_flipped_bit_under_fsdp2(lab, layout, bit, rank):
    """Of two replicas that differ in a last bit, nothing says which is right."""
    job = run(lab, layout, fault="flip", bit=bit, steps=21)
    alert = assert_alert(job, kind="replica_divergence", rank=rank, name="layers.2.mlp.up.weight")
    assert rank or "between ranks 0 and 2" in alert["message"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("phase", ["data", "forward", "backward"])
def test_slow_rank_and_its_phase(lab, layout, phase):
    job = run(lab, layout, fault="delay", phase=phase, lasts=10, steps=AT + 9)

    assert_alert(job, kind="straggler", rank=2, phase=phase)
    times = {row["rank"]: row[f"{phase}_seconds"] for row in job.run.rows("ranks") if row["step"] == 20}
    assert times[2] >= DELAY


@pytest.mark.parametrize(
    ("layout", "phase"),
    [
        ("ddp", "backward"),
        *(
            pytest.param(*it, marks=wide)
            for it in [("ddp", "data"), ("fsdp2", "forward"), ("fsdp2", "backward")]
        ),
    ],
)
def test_stopped_rank(lab, layout, phase):
    job = run(lab, layout, fault="stop", phase=phase, pause=7.5, steps=AT + 8)

    alert = assert_alert(
        job, kind="hang", severity="critical", step=AT, rank=2, phase=phase, last_healthy_step=AT - 1
    )
    assert "ranks 0, 1 and 3 are waiting" in alert["message"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("fault", "phase", "cause"),
    [
        ("kill", "backward", "signal 9|vanished"),
        ("raise", "forward", "ZeroDivisionError"),
        ("exit", "data", "rank 2 exited between steps 11 and 12, while rank"),
    ],
)
def test_lost_rank(lab, layout, fault, phase, cause):
    job = run(lab, layout, fault=fault, phase=phase, dies=True)

    alert = assert_alert(job, kind="rank_lost", severity="critical", step=AT, rank=2, phase=phase)
    assert re.search(cause, alert["message"])


def test_rank_that_exits_between_micro_batches(lab):
    job = run(lab, "ddp", fault="exit", phase="data", parts=2, dies=True)
    assert_alert(job, kind="rank_lost", step=AT, rank=2)


def test_rank_that_ctrl_c_reaches_first_is_not_lost(lab):
    assert run(lab, "ddp", fault="interrupt", phase="data", dies=True).alerts == []


@pytest.mark.parametrize("layout", LAYOUTS)
def test_same_batches_on_all_ranks(lab, layout):
    job = run(lab, layout, fault="duplicates", steps=5)
    alert = assert_alert(job, kind="duplicate_batches", severity="critical", step=1, raised_step=3)
    assert "ranks 0, 1, 2 and 3" in alert["message"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_layers_collapsed_router(lab, layout):
    job = run(lab, layout, fault="router", routed=True, lasts=99, steps=AT + 10)
    assert_alert(job, kind="expert_collapse", severity="critical", step=AT, name="layers.1.mlp")
