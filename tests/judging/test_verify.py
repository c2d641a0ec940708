import json

import pytest

from tests.jobs.porting import AT
from tests.support.processes import trainvitals
from trainvitals_daemon.judging.verify import verify


def checks_of(outcome):
    return {check.name: check for check in verify(outcome.run, None, 0.01).checks}


def test_the_norm_agrees_with_a_megatron_log_until_the_log_is_wrong(port, tmp_path):
    log = tmp_path / "train.log"
    folder = port("ddp", 2, log=str(log)).run.folder
    assert (
        "PASS    norm against the log: all 4 norms agree"
        in trainvitals("verify", folder, "--log", log).stdout
    )
    lines = log.read_text().splitlines()
    norm = lines[1].split()[-2]
    log.write_text(
        "\n".join([lines[0], lines[1].replace(norm, f"{float(norm) * 1.02:.3f}"), *lines[2:]]) + "\n"
    )
    result = trainvitals("verify", folder, "--log", log, "--json", check=False)
    check = json.loads(result.stdout)["checks"][0]
    assert (result.returncode, check["outcome"], check["failed"], check["step"]) == (1, "fail", 1, 2)
    log.write_text(lines[0].replace(" 1/", "99/") + "\n")
    assert trainvitals("verify", folder, "--log", log, check=False).returncode == 2
    result = trainvitals("verify", log, check=False)
    assert (result.returncode, result.stdout.count("NO DATA"), "PASS" in result.stdout) == (2, 4, False)


@pytest.mark.parametrize(
    ("layout", "ranks", "options"),
    [
        ("ddp", 2, {"parts": 2, "autocast": True}),
        ("fsdp2", 2, {}),
        ("fsdp2_and_tensor_parallel", 4, {}),
        pytest.param("fsdp2_and_tensor_parallel", 4, {"sequence": True}, marks=pytest.mark.wide),
    ],
)
def test_a_sound_reduction_passes(port, layout, ranks, options):
    check = checks_of(port(layout, ranks, **options))["reduction"]
    assert check.outcome == "pass", check.message
    assert check.checked > 4 * 30


@pytest.mark.parametrize(("fault", "name"), [("division", "reduction"), ("reduce", "replicas")])
def test_an_unsound_one_fails_at_its_step(port, fault, name):
    check = checks_of(port("by_hand", 2, fault=fault))[name]
    assert (check.outcome, check.step) == ("fail", AT)
