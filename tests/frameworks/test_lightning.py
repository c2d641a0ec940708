"""Lightning, with nothing but the environment variable."""

import pytest

from tests.jobs.reference import expected
from tests.support.expect import assert_steps, assert_tensors, assert_unharmed

pytestmark = pytest.mark.wide


@pytest.mark.parametrize(
    ("ranks", "job"),
    [(1, {"accumulation": 2}), (2, {"accumulation": 2}), (1, {"manual": True})],
    ids=["alone", "ddp", "two-optimizers"],
)
def test_lightning_gives_the_plain_loops_values_under_the_modules_own_names(lab, ranks, job):
    probed = lab.probed("lightning_fit.fit", ranks, **job)
    reference = expected(ranks, [job.get("accumulation", 1)] * 4)
    named = {(step, signal, f"net.{name}"): row for (step, signal, name), row in reference["tensors"].items()}

    assert probed.results[0]["global_step"] == (8 if job.get("manual") else 4)
    assert_steps(probed, reference)
    assert_tensors(probed.tensors(), named)
    assert probed.column("clipped") == [True] * 4
    assert probed.notes == []
    assert_unharmed(probed, lab.bare("lightning_fit.fit", ranks, **job))


@pytest.mark.parametrize("manual", [False, True])
def test_lightning_resumes_with_the_right_step_numbers(lab, folder, manual):
    checkpoint = str(folder / "last.ckpt")
    lab.bare("lightning_fit.fit", manual=manual, steps=2, save=checkpoint)
    resumed = lab.probed("lightning_fit.fit", manual=manual, resume=checkpoint)

    assert_steps(resumed, {"steps": expected()["steps"][2:]})
