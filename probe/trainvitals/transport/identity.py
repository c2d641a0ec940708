"""Who this rank is, from its launcher's environment and without a word to other ranks."""

import hashlib
import os
import re
import socket
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from trainvitals import notices, private
from trainvitals.layouts.world import rank_and_world_size
from trainvitals.protocol.frames import Identity, StepSource
from trainvitals.protocol.process import look_at
from trainvitals.protocol.settings import TICKET_VARIABLE, Settings

# The same on every rank of one launch, and different in at least some other launches.
_LAUNCH_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
    "SLURM_RESTART_COUNT",
)


def identify(settings: Settings, step_source: StepSource, rollbacks: int) -> Identity:
    rank, world_size = rank_and_world_size()
    meeting = private.rendezvous_address() if world_size > 1 else (socket.gethostname(), os.getpid())
    local = os.environ.get("LOCAL_WORLD_SIZE", "")
    # Containers that share a daemon can each use the same port.
    only_host = socket.gethostname() if local == str(world_size) else ""
    launch = repr([meeting, only_host, world_size, *map(os.environ.get, _LAUNCH_VARIABLES)])
    script = re.sub(r"^-c?$|^$", "python", Path(sys.argv[0] if sys.argv else "").stem)[:100]
    name = settings.run or name_from_launcher(os.environ, script)
    return Identity(
        launch=hashlib.sha256(launch.encode()).hexdigest()[:16],
        rollbacks=rollbacks,
        run=notices.encodable(name or script)[:200],
        named=bool(name),
        rank=rank,
        world_size=world_size,
        local_world_size=min(max(int(local), 1), world_size) if local.isdecimal() else world_size,
        host=socket.gethostname(),
        pid=os.getpid(),
        started=process.started if (process := look_at(os.getpid())) else 0.0,
        joined=time.time(),
        interval=settings.interval,
        step_source=step_source,
        uid=os.geteuid(),
        ticket=os.environ.get(TICKET_VARIABLE, ""),
    )


def name_from_launcher(environment: Mapping[str, str], script: str) -> str:
    """A name that survives a restart of the same job, or "" where the launcher has none."""
    if job := environment.get("SLURM_JOB_ID"):
        return f"{environment.get('SLURM_JOB_NAME') or script}-{job}"
    if "KUBERNETES_SERVICE_HOST" in environment:
        # The training operators point every rank at the job's first pod.
        first_pod = re.match(r"(.+?)-(master|worker|node)(-0)+(\.|$)", environment.get("MASTER_ADDR", ""))
        if first_pod:
            return first_pod[1]
    run_id = environment.get("TORCHELASTIC_RUN_ID", "none")
    if run_id in ("", "none"):
        return ""
    is_uuid = re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", run_id)
    return f"{script}-{run_id[:8] if is_uuid else run_id}"
