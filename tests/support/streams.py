"""Seeded streams of `steps` rows, and the incidents that they raise."""

import random

from trainvitals_daemon.detectors.incidents import Incidents
from trainvitals_daemon.merge.step import MergedStep


def healthy(steps=400, every=1, noise=0.15, seed=0):
    generator = random.Random(seed)
    return [
        {
            "step": point * every,
            "loss": (2.5 + 80 / (point + 10)) * generator.lognormvariate(0, noise / 10),
            "grad_norm": (1 + 5 / point) * generator.lognormvariate(0, noise),
            "lr": 1e-3,
            "skipped": False,
        }
        for point in range(1, steps + 1)
    ]


def column(name, values, **constants):
    return [{"step": step, name: value, **constants} for step, value in enumerate(values, 1)]


def scaled(rows, first, last=None, **factors):
    """The rows of those steps get each named column multiplied by its factor."""
    steps = range(first, (last or first) + 1)
    return [
        row | {name: row[name] * factor for name, factor in factors.items()} if row["step"] in steps else row
        for row in rows
    ]


def feed(incidents, rows, is_revision=False):
    return [event for row in rows for event in incidents.observe(MergedStep(row), is_revision)]


def alerts(rows, incidents=None):
    """The latest row of each incident."""
    events = feed(incidents or Incidents(), rows)
    return list({(event.row["kind"], event.row["step"]): event.row for event in events}.values())


def replay(rows, incidents=None):
    keys = ("kind", "severity", "step", "raised_step", "end_step")
    return [tuple(row[key] for key in keys) for row in alerts(rows, incidents)]
