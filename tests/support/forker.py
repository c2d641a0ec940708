"""Forks each job's ranks from one Python that has already imported torch, which saves seconds a job.

Started with or without TRAINVITALS, so the ranks meet the probe just as a script does.
"""

import atexit
import faulthandler
import importlib.util
import json
import os
import pickle
import signal
import sys
import time
import traceback
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.tensor.parallel

from tests.jobs.model import seed_everything

TIMEOUT_SECONDS = int(os.environ.get("JOB_TIMEOUT_SECONDS", "380"))


def run_rank(job, rank):
    folder = Path(job["folder"])
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    os.chdir(folder)
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": job["ranks"], "LOCAL_WORLD_SIZE": job["ranks"]}
    os.environ.update({key: str(value) for key, value in ranks.items()} if job["ranks"] > 1 else {})
    os.environ.update(job["environment"])
    if job["restart"]:
        sys.modules["trainvitals.startup"].stop()
        sys.modules["trainvitals.startup"].start()
    seed_everything()
    if job["ranks"] > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=job["ranks"])
    result = getattr(importlib.import_module(job["module"]), job["function"])(**job["arguments"])
    (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
    if job["ranks"] > 1:
        dist.barrier()
    atexit._run_exitfuncs()


def fork_rank(job, rank):
    pid = os.fork()
    if pid:
        return pid
    try:
        run_rank(job, rank)
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
        sys.stdout.flush()
        atexit._run_exitfuncs()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def main():
    torch.set_num_threads(1)
    if "trainvitals" in sys.modules and importlib.util.find_spec("numba"):
        importlib.import_module("trainvitals.kernels.fused_cpu")
    for line in sys.stdin:
        job = json.loads(line)
        running = {fork_rank(job, rank) for rank in range(job["ranks"])}
        failed = False
        while running:
            pid, status = os.wait()
            running.discard(pid)
            if status and not failed:
                failed = True
                # As torchrun does, once it has noticed.
                time.sleep(0.1)
                for other in running:
                    os.kill(other, signal.SIGTERM)
        print(int(failed), flush=True)


if __name__ == "__main__":
    main()
