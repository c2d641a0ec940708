"""The probe's start-up time and memory, and the portable path's operations per step."""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support.processes import DaemonProcess, execute

STEPS = 10_000


def megabytes(pid="self"):
    """Resident memory: all of it, and the part that is not shared with other processes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return [int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024 for field in ("VmRSS", "RssAnon")]


def train(steps):
    from benchmarks import shapes

    shapes.SHAPES["small"] = shapes.Shape(lambda: shapes.GPT(2, 32), (2, 8))
    job, memory = shapes.Job("small"), []
    for step in range(1, steps + 1):
        job.step()
        if step == 1:
            print(time.time())
        if step in (steps // 10, steps):
            memory.append(megabytes())
    print(json.dumps(memory))


def count_operations(shape):
    import torch
    from torch.profiler import profile

    from benchmarks.shapes import Job

    if devices := sys.modules.get("trainvitals.devices"):
        # Batches as large as an accelerator gets.
        elements = devices.batch_elements(torch.device("cuda"))
        devices.batch_elements = lambda _: elements
    job = Job(shape)
    job.step()
    with profile() as trace:
        job.step()
    views = (
        "view",
        "reshape",
        "split",
        "unsqueeze",
        "select",
        "slice",
        "detach",
        "to",
        "resolve_conj",
        "resolve_neg",
    )
    operations = [event for event in trace.events() if event.name.startswith("aten::")]
    outermost = [
        event for event in operations if not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))
    ]
    print(sum(event.name.removeprefix("aten::") not in views for event in outermost))


def call(expression, **variables):
    code = f"from benchmarks.footprint import *; {expression}"
    return execute(sys.executable, "-c", code, **variables).stdout.splitlines()


def start_up(**variables):
    """Seconds from launch to the end of the first step."""
    started = time.time()
    return float(call("train(1)", **variables)[0]) - started


def main():
    with tempfile.TemporaryDirectory(prefix="tv") as name:
        daemon = DaemonProcess(Path(name))
        fused = {"TRAINVITALS": "1", "TRAINVITALS_ENDPOINT": daemon.endpoint}
        paths = {"fused": fused, "portable": fused | {"TRAINVITALS_FUSED": "0"}}
        try:
            print("\nfootprint")
            rounds = np.array([[start_up(**each) for each in ({}, *paths.values())] for _ in range(8)][1:])
            bare = np.array(json.loads(call(f"train({STEPS})")[1]))
            for column, (label, variables) in enumerate(paths.items(), 1):
                low, median, high = np.percentile(rounds[:, column] - rounds[:, 0], [25, 50, 75])
                early, late = np.array(json.loads(call(f"train({STEPS})", **variables)[1])) - bare
                print(f"  {label}: start-up +{median:.2f} s (quartiles {low:.2f} to {high:.2f})")
                print(
                    f"    resident +{early[0]:.1f} MB at step {STEPS // 10}, "
                    f"+{late[0]:.1f} MB at step {STEPS}; "
                    f"private +{early[1]:.1f} and +{late[1]:.1f} MB"
                )
            for shape in ("deep", "wide"):
                every_step = paths["portable"] | {"TRAINVITALS_INTERVAL": "1"}
                counts = [int(call(f"count_operations({shape!r})", **each)[0]) for each in ({}, every_step)]
                print(
                    f"  portable, interval 1, {shape}: {counts[1] - counts[0]} operations a step, "
                    f"on top of the job's {counts[0]}"
                )
        finally:
            daemon.stop()


if __name__ == "__main__":
    main()
