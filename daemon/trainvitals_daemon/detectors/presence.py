"""What the daemon can tell of a rank without its help, which `hang` and `rank_lost` go by."""

import math
from typing import NamedTuple

from trainvitals.protocol.ring import PHASES, Activity


class Ending(NamedTuple):
    # On the daemon's clock.
    at: float
    said_farewell: bool
    # The class of the exception that ended it.
    error: str = ""
    # Its exit code, or the signal as a negative one. None if the process was gone too soon to tell.
    code: int | None = None
    # By Ctrl-C.
    interrupted: bool = False


class Presence(NamedTuple):
    rank: int
    # None for a rank without a ring.
    activity: Activity | None
    # How long that has not changed, and how long the process has been stopped by a signal.
    still_seconds: float = 0.0
    stopped_seconds: float = 0.0
    # Whether it has been using a processor meanwhile. None if the daemon cannot see the process.
    is_busy: bool | None = None
    ending: Ending | None = None
    # Whether it has done something within the last second.
    is_moving: bool = False
    # Its node's daemon has fallen silent.
    is_cut_off: bool = False
    # How long ago it was last seen stopped.
    awake_seconds: float = math.inf

    def progress(self) -> tuple[int, int]:
        if self.activity is None:
            return 0, 0
        return self.next_step(), PHASES.index(self.activity.phase)

    def next_step(self) -> int:
        """The step that it has yet to finish."""
        return 0 if self.activity is None else self.activity.step + (self.activity.phase == "between")

    def phase(self) -> str | None:
        return self.activity and ("data" if self.activity.phase == "between" else self.activity.phase)

    def whereabouts(self) -> str:
        if self.activity is None:
            return ""
        if self.activity.phase == "between":
            return f" between steps {self.activity.step} and {self.activity.step + 1}"
        when = "after" if self.activity.outside else "in"
        return f" {when} the {self.activity.phase} of step {self.activity.step}"
