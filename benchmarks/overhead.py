"""The time that trainvitals and its peers add to a step.

Each contender has its own process. They take turns, one step each per round in a shuffled order, and
a contender's cost is the median over rounds of its step less the bare step of the same round.
"""

import argparse
import importlib.util
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.shapes import CPU_SHAPES, SHAPES
from tests.support.processes import DaemonProcess, environment

WARM_UP, INTERVAL = 3, 10
NOISE = "bare again (the noise)"
ALL_DEFAULTS = {"TRAINVITALS": "1", "TRAINVITALS_INTERVAL": "1"}
# What the peers read.
EVERY_STEP = ALL_DEFAULTS | {
    "TRAINVITALS_SIGNALS": "grad,activation,activation_grad,param,exp_avg,exp_avg_sq"
}
# By label: variables, peer, and whether the time inside the probe is wanted rather than the step's.
CONTENDERS = {
    "bare": ({}, None, False),
    NOISE: ({}, None, False),
    "trainvitals, defaults": ({"TRAINVITALS": "1"}, None, False),
    "trainvitals, defaults, timed inside": ({"TRAINVITALS": "1"}, None, True),
    "trainvitals, interval 1": (EVERY_STEP, None, False),
    "trainvitals, interval 1, timed inside": (EVERY_STEP, None, True),
    "trainvitals, interval 1, portable": (EVERY_STEP | {"TRAINVITALS_FUSED": "0"}, None, False),
    "trainvitals, all at interval 1": (ALL_DEFAULTS, None, False),
    "trainvitals, all at interval 1, timed inside": (ALL_DEFAULTS, None, True),
    "one read of the same bytes": ({}, "one_read", False),
    "careful hook": ({}, "careful_hook", False),
    "msprobe": ({}, "msprobe", False),
}
# Returning memory to the system on every step would add page faults that differ from process to process.
STEADY_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def head_start(label):
    """The first periodic step names its tensors, which is no part of a later one's cost."""
    return INTERVAL * ("defaults" in label)


def measure(shape, labels, options, folder, daemon):
    """By label, the seconds of each round."""
    workers = {}
    for label in labels:
        variables, peer, clocked = CONTENDERS[label]
        job = {
            "shape": shape,
            "device": options.device,
            "compiled": options.compile,
            "peer": peer,
            "clocked": clocked,
        }
        with (folder / f"{label}.log").open("w") as log:
            workers[label] = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", json.dumps(job)],
                env=environment(TRAINVITALS_ENDPOINT=daemon.endpoint, **STEADY_MALLOC, **variables),
                cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True,
            )  # fmt: skip

    def step(label):
        print(file=workers[label].stdin, flush=True)
        answer = workers[label].stdout.readline()
        log = (folder / f"{label}.log").read_text()
        if not answer or "turned off" in log:
            sys.exit(f"{label} failed:\n{log[-3000:]}")
        return float(answer)

    for label in labels:
        for _ in range(head_start(label)):
            step(label)
    seconds, order = {label: [] for label in labels}, random.Random(0)
    for _ in range(WARM_UP + options.rounds):
        for label in order.sample(labels, len(labels)):
            seconds[label].append(step(label))
    for worker in workers.values():
        worker.communicate("")
    return {label: np.array(values[WARM_UP:]) for label, values in seconds.items()}


def quartiles(label, seconds):
    """Of the added time. With default settings every tenth step does more, and has its share."""
    added = seconds[label] - (0 if CONTENDERS[label][2] else seconds["bare"])
    periodic = (np.arange(len(added)) + WARM_UP + 1) % INTERVAL == 0
    if "defaults" not in label:
        return np.percentile(added, [25, 50, 75])
    usual = np.percentile(added[~periodic], [25, 50, 75])
    return (usual * (INTERVAL - 1) + np.median(added[periodic])) / INTERVAL


def report(shape, seconds):
    bare = np.median(seconds["bare"])
    added = {label: quartiles(label, seconds) for label in seconds if label != "bare"}
    print(f"\n{shape}: a bare step takes {bare * 1e3:.1f} ms")
    print(f"  {'':45}{'adds ms':>9}{'quartiles':>19}{'of a step':>11}{'msprobe/it':>12}{'hook/it':>9}")
    for label, (low, median, high) in added.items():
        # A ratio to a cost that the noise hides would mean nothing.
        is_clear = low > 0 and (CONTENDERS[label][2] or NOISE not in added or median > added[NOISE][2])
        ratios = [
            f"{added[peer][1] / median:.1f}x" if peer in added and is_clear else ""
            for peer in ("msprobe", "careful hook")
        ]
        spread = f"{low * 1e3:.1f} to {high * 1e3:.1f}"
        print(
            f"  {label:45}{median * 1e3:9.1f}{spread:>19}{median / bare:11.1%}{ratios[0]:>12}{ratios[1]:>9}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=CPU_SHAPES, help=", ".join(SHAPES))
    parser.add_argument("--rounds", type=int, default=15, choices=range(INTERVAL, 10_000), metavar="N")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument(
        "--only", nargs="+", metavar="LABEL", choices=list(CONTENDERS), help="contenders beside `bare`"
    )
    options = parser.parse_args()
    chosen = list(dict.fromkeys(["bare", *(options.only or CONTENDERS)]))
    if "msprobe" in chosen and importlib.util.find_spec("msprobe") is None:
        print("mindstudio-probe is not installed, so msprobe is left out")
        chosen.remove("msprobe")
    for shape in options.shapes:
        # msprobe would take most of the benchmark's time on this one shape.
        labels = [label for label in chosen if options.only or (label, shape) != ("msprobe", "tiny-tensors")]
        with tempfile.TemporaryDirectory(prefix="tv") as name:
            daemon = DaemonProcess(Path(name))
            try:
                seconds = measure(shape, labels, options, Path(name), daemon)
                archived = [attempt.steps for attempt in daemon.status().attempts]
            finally:
                daemon.stop()
        probes = [label for label in labels if "TRAINVITALS" in CONTENDERS[label][0]]
        if sorted(archived) != sorted(head_start(label) + WARM_UP + options.rounds for label in probes):
            sys.exit(f"the daemon merged {archived} steps, so the probe did not do all its work")
        report(shape, seconds)


if __name__ == "__main__":
    main()
