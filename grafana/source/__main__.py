"""Writes the files that are made from others."""

import json
import textwrap
from pathlib import Path

from grafana.source import experts, fleet, layers, overview, ranks

_ROOT = Path(__file__).parents[2]
_RULE_HEADER = """\
# Written by `make dashboards` from deploy/prometheus/rules.yml.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: trainvitals
spec:
"""


def generated() -> dict[Path, str]:
    boards = [module.build() for module in (overview, layers, experts, ranks, fleet)]
    files = {
        _ROOT / f"grafana/dashboards/{board['uid']}.json": json.dumps(board, indent=1, sort_keys=True) + "\n"
        for board in boards
    }
    rules = textwrap.indent((_ROOT / "deploy/prometheus/rules.yml").read_text(), "  ")
    return files | {_ROOT / "deploy/kubernetes/monitoring/prometheus-rule.yaml": _RULE_HEADER + rules}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
