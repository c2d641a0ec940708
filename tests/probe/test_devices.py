"""The accelerator path, on a stand-in that refuses what Ascend refuses."""

import pytest

from tests.jobs.model import batch
from tests.jobs.reference import expected
from tests.support.expect import assert_steps, assert_tensors, assert_unharmed


@pytest.mark.parametrize("clip", [True, False])
def test_right_numbers_with_no_host_read_and_one_copy_a_step(lab, clip):
    probed = lab.probed("accelerated.train", clip=clip)
    reference = expected(clip="norm" if clip else "none")

    assert_steps(probed, reference)
    assert_tensors(probed.tensors(), reference["tensors"])
    assert probed.column("doubled") == pytest.approx([2 * loss for loss in probed.column("loss")])
    assert probed.run.rows("ranks")[0]["sample_ids"] == (batch(1)[0][:2, 0] + 2**40).tolist()
    for counts in probed.results[0]["counts"]:
        assert (counts.get("host reads", 0), counts["asynchronous copies"]) == (0, 1)
    assert_unharmed(probed, lab.bare("accelerated.train", clip=clip))


def test_step_time_is_the_devices(lab):
    rows = lab.probed("accelerated.train").steps
    assert rows[3]["step_seconds"] > 100 * (rows[3]["time"] - rows[2]["time"])


def test_nothing_is_recorded_into_a_device_graph(lab):
    probed = lab.probed("accelerated.train", captured_step=3)

    assert not any(probed.results[0]["counts"][2].values())
    assert probed.column("loss") == pytest.approx(
        [expected()["steps"][index]["loss"] for index in (0, 1, 3)], rel=1e-4
    )


def test_stuck_device_does_not_hold_the_exit(lab):
    probed = lab.probed("accelerated.train", stuck=True)
    assert (probed.column("step"), probed.attempts[0].frames_lost) == ([1, 2], 2)


def test_the_device_of_the_loss_is_followed_where_the_weights_are_on_the_host(lab):
    probed = lab.probed("accelerated.weights_on_the_host")
    assert probed.column("step") == [1, 2, 3]
    assert probed.run.rows("ranks")[-1]["device"].startswith(probed.results[0])
