"""The alert rules under `promtool test rules`, and the configurations under their own programs' checks."""

import json

import pytest
import yaml

from tests.daemon.test_prometheus import SERVERS
from tests.support.processes import ROOT, execute

CONFIG = ROOT / "deploy/prometheus"
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load((CONFIG / "rules.yml").read_text())["groups"]
    for rule in group["rules"]
}
RAISED, OPEN = "trainvitals_incident_timestamp_seconds", "trainvitals_incidents_open"
SPIKE = {"run": "job", "scope": "job", "kind": "grad_spike", "severity": "critical"}
HANG = SPIKE | {"kind": "hang"}
# A sample a minute. The incident is raised at 10 minutes.
ONCE, RISES = "_x10 600x30", "3x9 4x30"
# The series with its labels and values, and the minutes at which the alert fires and is quiet.
CASES = {
    "TrainvitalsGradientSpike": [
        (RAISED, SPIKE, ONCE, [10, 14], [9, 15]),
        # The job and its sidecar end at once.
        (RAISED, SPIKE, "_x10 600 stale", [10, 14], [16]),
        # An old incident, seen by a Prometheus that has just started.
        (RAISED, SPIKE, "_x20 600x10", [], [20, 21]),
        (OPEN, SPIKE, "0x9 1x19 0x5", [10, 29], [9, 30]),
        (RAISED, SPIKE | {"scope": "node"}, ONCE, [], [10]),
        (RAISED, HANG, ONCE, [], [10]),
    ],
    "TrainvitalsIncident": [
        (RAISED, HANG, ONCE, [10, 14], [9, 15]),
        (OPEN, HANG, "0x9 1x19 0x5", [10, 29], [9, 30]),
        (OPEN, HANG | {"scope": "node"}, "1x20", [], [10]),
        (RAISED, SPIKE, ONCE, [], [10]),
    ],
    "TrainvitalsDaemonDown": [
        ("up", {"job": "trainvitals"}, "1 0 1x7 0x5 1", [12], [1, 2, 11, 16]),
        ("up", {"job": "other"}, "0x20", [], [10]),
    ],
    "TrainvitalsFramesDropped": [
        ("trainvitals_frames_lost_total", {"run": "job", "scope": "job"}, RISES, [10], [9, 16]),
        ("trainvitals_frames_lost_total", {"run": "job", "scope": "node"}, RISES, [], [10]),
        ("trainvitals_frames_rejected_total", {"reason": "malformed"}, RISES, [10], [9, 16]),
    ],
    "TrainvitalsArchiveFailing": [("trainvitals_archive_errors_total", {}, RISES, [10], [9, 16])],
    "TrainvitalsRootUnreachable": [
        ("trainvitals_upstream_connected", {}, "0 0 1x7 0x9 1", [15], [1, 14, 20])
    ],
    "TrainvitalsBacklogOverflowing": [("trainvitals_backlog_dropped_total", {}, RISES, [10], [9, 16])],
    "TrainvitalsNotificationsFailing": [
        (
            "trainvitals_notifications_total",
            {"receiver": "webhook", "outcome": "failed"},
            RISES,
            [10],
            [9, 26],
        ),
        ("trainvitals_notifications_total", {"receiver": "webhook", "outcome": "delivered"}, RISES, [], [10]),
    ],
}


def unit_test(alert, name, labels, values, firing, quiet):
    series = name + "{" + ",".join(f'{key}="{value}"' for key, value in labels.items()) + "}"
    severity = "critical" if "severity" in labels else RULES[alert]["labels"]["severity"]
    alerts = f'count(ALERTS{{alertname="{alert}", alertstate="firing", severity="{severity}"}})'
    return {
        "interval": "1m",
        "input_series": [{"series": series, "values": values}],
        "promql_expr_test": [
            {"expr": alerts, "eval_time": f"{at}m", "exp_samples": [{"value": 1}] * (at in firing)}
            for at in (*firing, *quiet)
        ],
    }


@pytest.mark.parametrize("alert", RULES)
def test_rule_fires_and_stays_quiet(alert, folder):
    tests = [unit_test(alert, *case) for case in CASES[alert]]
    (folder / "test.yml").write_text(json.dumps({"rule_files": [str(CONFIG / "rules.yml")], "tests": tests}))
    execute(SERVERS / "promtool", "test", "rules", folder / "test.yml")


def test_prometheus_accepts_its_configuration():
    checked = execute(SERVERS / "promtool", "check", "config", CONFIG / "prometheus.yml")
    assert "WARNING" not in checked.stdout + checked.stderr


@pytest.mark.parametrize(("severity", "receiver"), [("critical", "pager"), ("warning", "chat")])
def test_only_critical_alerts_page(severity, receiver):
    config = f"--config.file={CONFIG}/alertmanager.yml"
    routed = execute(SERVERS / "amtool", "config", "routes", "test", config, f"severity={severity}")
    assert routed.stdout.split() == [receiver]
