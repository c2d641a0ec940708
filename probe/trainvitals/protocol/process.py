"""When a process started, which tells launches apart and a live process from a reused pid."""

import os
import time
from pathlib import Path


def started_at(pid: int) -> float | None:
    """Seconds since 1970, or None if there is no such process or it has exited."""
    try:
        # The command's name comes before these fields and may hold anything.
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[18]) / os.sysconf("SC_CLK_TCK")
    return None if state == b"Z" else time.time() - max(age, 0)
