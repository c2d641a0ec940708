"""The detectors on real runs of other trainers."""

import functools

import pytest

from benchmarks.alerts import BLOOM_PLACES, DATA, our_incidents, read, with_bloom_spike
from trainvitals_daemon.source import open_source

pytestmark = pytest.mark.skipif(not DATA.exists(), reason="the public logs are not here")
steps_of = functools.cache(functools.partial(read, DATA))


def alerts_of(name):
    return open_source(DATA / "logs" / name).rows("alerts")


def test_healthy_gpt2_run_has_a_few_warnings_at_most():
    found = alerts_of("llmc/main.log")
    assert len(found) <= 5
    assert {row["severity"] for row in found} <= {"warning"}


def test_healthy_fine_tune_has_nothing():
    assert alerts_of("hf-trainer/healthy.json") == []


@pytest.mark.parametrize("onset", BLOOM_PLACES)
def test_blooms_spike_is_one_incident_that_is_critical_on_its_second_step_and_resolves(onset):
    rows = steps_of("llmc/main.log")[onset - 300 : onset + 100]
    found = our_incidents(with_bloom_spike(rows, steps_of("bloom/spike.log"), onset))
    (row,) = [row for row in found if row["raised_step"] >= onset]
    assert (row["kind"], row["severity"]) == ("grad_spike", "critical")
    assert onset <= row["step"] <= row["raised_step"] <= onset + 1
    assert onset + 7 <= row["end_step"] < onset + 35


def test_mixtrals_spike_is_found_and_its_padding_is_not():
    found = alerts_of("megatron/mixtral_8x7b_lts_a100.json")
    assert [(row["kind"], row["step"], row["end_step"]) for row in found] == [("loss_spike", 4050, 4055)]


@pytest.mark.parametrize("name", ["lr_hot", "fp16_nan", "lr_zero"])
def test_broken_fine_tune_is_one_incident_that_is_critical_within_ten_points(name):
    (row,) = alerts_of(f"hf-trainer/{name}.json")
    assert row["severity"] == "critical"
    assert row["raised_step"] <= steps_of(f"hf-trainer/{name}.json")[9]["step"]
