"""One contender's process. Takes a step for each line it reads, and prints the seconds that took."""

import json
import os
import sys
import time

import torch

from benchmarks import peers
from benchmarks.shapes import Job


class ProbeClock:
    """Times the probe's side of its boundary. On a noisy machine that resolves what a difference cannot."""

    seconds, depth = 0.0, 0

    def __enter__(self):
        self.shield = torch._C.DisableTorchFunction()
        self.shield.__enter__()
        ProbeClock.depth += 1
        self.started = time.perf_counter()

    def __exit__(self, *error):
        ProbeClock.depth -= 1
        if not ProbeClock.depth:
            ProbeClock.seconds += time.perf_counter() - self.started
        self.shield.__exit__(*error)


def main(shape, device, compiled, peer, clocked):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    torch.set_num_threads(1)
    job = Job(shape, device, compiled)
    if peer:
        getattr(peers, peer)(job)
    if clocked:
        sys.modules["trainvitals.private"].no_function_modes = ProbeClock
    wait = torch.get_device_module(device).synchronize
    for _ in sys.stdin:
        ProbeClock.seconds, started = 0.0, time.perf_counter()
        job.step()
        wait()
        print(ProbeClock.seconds if clocked else time.perf_counter() - started, file=answers)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
