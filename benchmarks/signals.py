"""What each signal adds to a step that takes it, timed inside the probe, in one process.

The signals take turns in a shuffled order. Each turn is a step with `grad` and that signal, less the
round's step with `grad` alone.
"""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.shapes import SHAPES, Job
from benchmarks.worker import ProbeClock
from tests.support.processes import DaemonProcess
from trainvitals import notices, private, startup
from trainvitals.protocol.catalogue import SIGNALS
from trainvitals.protocol.frames import Change

WARM_UP = 1


def measure(shape, rounds):
    """By signal, the seconds of each round."""
    startup.start()
    session = sys.modules["trainvitals.hooks.state"].session
    job, seconds, order = Job(shape), {name: [] for name in SIGNALS}, random.Random(0)
    for turn, name in enumerate(
        name for _ in range(WARM_UP + rounds) for name in order.sample([*SIGNALS], len(SIGNALS))
    ):
        session.panel.schedule.hear([Change(turn + 1, 0, {"signals": ("grad", name)})])
        # Changing over is work of its own.
        session.begin("between")
        ProbeClock.seconds = 0.0
        job.step()
        dist.all_reduce(job.model.head.weight.grad)
        seconds[name].append(ProbeClock.seconds)
    startup.stop()
    if notices.failed_parts:
        sys.exit(f"the probe turned off {notices.failed_parts}")
    return {name: np.array(values[WARM_UP:]) for name, values in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["deep", "wide", "moe"], help=", ".join(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    private.no_function_modes = ProbeClock
    with tempfile.TemporaryDirectory(prefix="tv") as name:
        daemon = DaemonProcess(Path(name))
        os.environ |= {
            "TRAINVITALS_ENDPOINT": daemon.endpoint,
            "TRAINVITALS_INTERVAL": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        dist.init_process_group("gloo", f"file://{name}/store", rank=0, world_size=1)
        try:
            results = {shape: measure(shape, options.rounds) for shape in options.shapes}
        finally:
            daemon.stop()
    print(f"\n{'ms, median':18}", *(f"{shape:>12}" for shape in results))
    for name in SIGNALS:
        added = [np.median(it[name] - it["grad"] * (name != "grad")) for it in results.values()]
        print(f"{name:18}", *(f"{seconds * 1e3:12.1f}" for seconds in added))


if __name__ == "__main__":
    main()
