"""What Linux says of a process."""

import os
import time
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    # As in ps: T is stopped, and Z has exited.
    state: str
    # Seconds since 1970. It tells launches apart, and a live process from a reused pid.
    started: float
    cpu_seconds: float
    # As waitpid would give it, once the process is exiting. Another user reads 0.
    wait_status: int


def look_at(pid: int) -> Process | None:
    try:
        # The command's name comes before these fields and may hold anything.
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except (OSError, ValueError):
        return None
    ticks = os.sysconf("SC_CLK_TCK")
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[18]) / ticks
    return Process(
        state, time.time() - max(age, 0), (int(fields[10]) + int(fields[11])) / ticks, int(fields[48])
    )
