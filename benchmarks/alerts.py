"""False alarms and delays on public logs: our detectors against three published rules."""

import argparse
import math
import statistics
import time
from collections import deque
from pathlib import Path

import numpy as np

from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.detectors.incidents import QUIET_STEPS, Incidents
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.source import open_source

DATA = Path(__file__).parents[2] / "shared" / "data"
WATCHED = ("loss", "grad_norm")
BLOOM_ONSET, MIXTRAL_ONSET = 31215, 4050
BLOOM_PLACES = range(500, 19_000, 1000)
# Long enough for an incident to resolve.
BLOOM_AFTER = 100


def olmo_core(values):
    """StabilityMonitorCallback: above the mean plus 6 deviations of the 128 values before."""
    window = deque(maxlen=128)
    for value in values:
        with np.errstate(invalid="ignore"):
            deviation = np.std(window) if len(window) == window.maxlen else 0
        yield deviation >= 1e-10 and value > np.mean(window) + 6 * deviation
        window.append(value)


def msprobe(values):
    """AnomalyTurbulence with its example threshold: half above a running mean that decays by 0.99."""
    mean = abs(values[0]) if values else 0
    for value in map(abs, values):
        yield value > 1.5 * mean
        mean += 0.01 * (value - mean)


def megatron(values):
    """RerunStateMachine.is_unexpectedly_large: 10 times the largest of the first 100 finite values."""
    first = []
    for value in map(abs, values):
        yield len(first) == 100 and 10 * max(first) <= value < math.inf
        if len(first) < 100 and math.isfinite(value):
            first.append(value)


RULES = {"OLMo-core": olmo_core, "msprobe": msprobe, "Megatron": megatron}


def flagged_steps(rule, rows):
    steps = set()
    for name in WATCHED:
        values = {row["step"]: row[name] for row in rows if row[name] is not None}
        steps.update(step for step, flag in zip(values, rule(list(values.values())), strict=True) if flag)
    return sorted(steps)


def count_incidents(steps, rows):
    """Groups a rule's flags as ours are grouped."""
    places = np.searchsorted([row["step"] for row in rows], steps)
    return int((np.diff(places, prepend=-math.inf) > QUIET_STEPS).sum())


def our_events(rows):
    incidents = Incidents()
    return [event for row in rows for event in incidents.observe(MergedStep(row))]


def our_incidents(rows):
    return list({(row["kind"], row["step"]): row for _, row in our_events(rows)}.values())


def read(data, name):
    rows = open_source(data / "logs" / name).rows("steps")
    return [row for row in rows if any(row[name] is not None for name in WATCHED)]


def with_bloom_spike(rows, bloom, onset):
    """Scaled by the usual level before `onset`. The steps that BLOOM's excerpt lacks decay geometrically."""
    known = [row["step"] - BLOOM_ONSET + onset for row in bloom]
    before = [row for row in rows if row["step"] < onset][-16:]
    rows = [row.copy() for row in rows if row["step"] < onset + BLOOM_AFTER]
    for name in WATCHED:
        usual = statistics.median(row[name] for row in before)
        logs = np.log([row[name] / bloom[0][name] for row in bloom])
        for row in rows:
            if onset <= row["step"] <= known[-1]:
                row[name] = usual * math.exp(np.interp(row["step"], known, logs))
    return rows


def false_alarms(rows):
    severities = [row["severity"] for row in our_incidents(rows)]
    ours = f"{severities.count('critical')} critical, {severities.count('warning')} warnings"
    return [ours, *(count_incidents(flagged_steps(rule, rows), rows) for rule in RULES.values())]


def delays(rows, onset):
    """In logged points from the first abnormal one, which is 1: our first alert, our critical, each rule."""
    raised = [row for change, row in our_events(rows) if change == "raised"]
    alarms = [
        [row["raised_step"] for row in raised],
        [row["raised_step"] for row in raised if row["severity"] == "critical"],
        *(flagged_steps(rule, rows) for rule in RULES.values()),
    ]
    points = [row["step"] for row in rows if row["step"] >= onset]
    return [next((points.index(step) + 1 for step in steps if step >= onset), None) for steps in alarms]


def span(points):
    found = sorted(point for point in points if point is not None)
    if not found:
        return "missed"
    text = f"{found[0]}" if found[0] == found[-1] else f"{found[0]} to {found[-1]}"
    return text if len(found) == len(points) else f"{text}; missed {len(points) - len(found)}"


def print_table(heads, lines):
    print()
    for cells in (heads, ["---"] * len(heads), *lines):
        print("|", " | ".join(map(str, cells)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=DATA, help="the folder that holds logs/")
    data = parser.parse_args().data
    if not (data / "logs").is_dir():
        parser.error(f"{data} has no logs/ folder")
    gpt2, bloom = read(data, "llmc/main.log"), read(data, "bloom/spike.log")
    mixtral = read(data, "megatron/mixtral_8x7b_lts_a100.json")
    healthy = {
        "GPT-2 124M in llm.c": gpt2,
        "3B fine-tune": read(data, "hf-trainer/healthy.json"),
        "Mixtral 8x7B without its spike": [
            row for row in mixtral if not 0 <= row["step"] - MIXTRAL_ONSET < 50
        ],
    }
    lines = [[name, f"{len(rows):,}", *false_alarms(rows)] for name, rows in healthy.items()]
    print_table(["Healthy log", "Points", "trainvitals", *RULES], lines)

    faults = {
        f"BLOOM's spike at {len(BLOOM_PLACES)} places in the GPT-2 log": [
            (with_bloom_spike(gpt2, bloom, onset), onset) for onset in BLOOM_PLACES
        ],
        "Mixtral's loss spike": [(mixtral, MIXTRAL_ONSET)],
        **{
            f"Fine-tune, `{name}`": [(read(data, f"hf-trainer/{name}.json"), onset)]
            for name, onset in (("lr_hot", 10), ("fp16_nan", 20), ("lr_zero", 5))
        },
    }
    lines = [
        [name, *map(span, zip(*(delays(*case) for case in cases), strict=True))]
        for name, cases in faults.items()
    ]
    print_table(["Fault", "trainvitals", "trainvitals, critical", *RULES], lines)

    speed = {"step_seconds": 1.0, "tokens_per_second": 5e5, "skipped": False}
    whole = [dict.fromkeys(TABLES["steps"]) | row | speed for row in gpt2]
    start = time.process_time()
    our_events(whole)
    print(f"\nall detectors: {(time.process_time() - start) / len(whole) * 1e6:.0f} microseconds a step")


if __name__ == "__main__":
    main()
