"""torchtitan's Trainer, with nothing but the environment variable."""

import pytest

from tests.support.expect import assert_steps, assert_tensors, assert_unharmed

pytestmark = pytest.mark.wide


@pytest.fixture(scope="module")
def reference(lab):
    return lab.bare("titan.expected").results[0]


@pytest.mark.parametrize("job", [{"data_ranks": 2, "checkpointing": "selective"}, {"tensor": 2}], ids=str)
def test_trainer_gives_the_plain_loops_values(lab, reference, job):
    probed = lab.probed("titan.train", 2, **job)
    log = probed.results[0]["log"]

    assert_steps(probed, reference, columns=("grad_norm", "tokens", "lr"))
    assert_tensors(probed.tensors(), reference["tensors"])
    assert probed.column("reported_grad_norm") == [row["norm"] for row in log]
    # Each rank divides by all ranks' tokens. torchtitan adds those shares up, and `loss` is their mean.
    shares = [row["loss"] / job.get("data_ranks", 1) for row in log]
    assert probed.column("loss") == pytest.approx(shares, rel=1e-4)
    assert probed.notes == []
    assert_unharmed(probed, lab.bare("titan.train", 2, **job))


def test_pipeline_matches_torchtitans_log(lab, reference):
    probed = lab.probed("titan.train", 2, pipeline=2)
    # In a pipeline, this release runs backward on the sum over tokens.
    summed = [row["grad_norm"] * row["tokens"] for row in reference["steps"]]

    assert probed.column("grad_norm") == pytest.approx(summed, rel=1e-4)
    assert [row["norm"] for row in probed.results[1]["log"]] == pytest.approx(summed, rel=1e-4)
    assert_tensors(probed.tensors(), reference["tensors"], signals=("activation", "param", "exp_avg"))
    assert probed.notes == []
    assert_unharmed(probed, lab.bare("titan.train", 2, pipeline=2))
