"""The `timing` signal: a rank's own time in each phase, apart from the time that it waits for others."""

import resource
from typing import Literal, TypeAlias

import torch

from trainvitals.boundary import guarded
from trainvitals.devices import Marker
from trainvitals.protocol.frames import Phases

SIGNAL = "timing"
WAITING: Literal["waiting"] = "waiting"
_MAX_MARKS = 1 << 13

# What follows a backward is loading the next micro-batch, or else clipping and the like.
Label: TypeAlias = Literal["data", "forward", "backward", "optimizer", "waiting", "after backward"]


class Lap:
    """From the end of one optimizer step to the end of the next."""

    def __init__(self, start: Marker) -> None:
        self.marks: list[tuple[Marker, Label]] = [(start, "data")]
        self.compiled = False

    def phases(self) -> Phases | None:
        """Only once every marker is reached."""
        if len(self.marks) > _MAX_MARKS:
            return None
        seconds = dict.fromkeys(Phases._fields, 0.0)
        following = "optimizer"
        for (start, label), (end, _) in reversed(list(zip(self.marks, self.marks[1:], strict=False))):
            if label == "after backward":
                label = "data" if following == "forward" else "optimizer"
            elif label != WAITING:
                following = label
            seconds[label] += end.seconds_since(start)
        return Phases(**seconds)


class Timeline:
    def __init__(self) -> None:
        self._lap: Lap | None = None
        self._phase: Label = "data"
        self.compiled = False

    def switch(self, label: Label | None) -> None:
        """None goes back to the phase before a wait."""
        label = label or self._phase
        if label != WAITING:
            self._phase = label
        if self._lap and len(marks := self._lap.marks) <= _MAX_MARKS and marks[-1][1] != label:
            marks.append((marks[0][0].later(), label))

    def restart(self, marker: Marker, is_on: bool) -> Lap | None:
        """Returns the lap that ends at `marker`."""
        lap, self._lap, self._phase = self._lap, Lap(marker) if is_on else None, "data"
        if lap is not None:
            lap.marks.append((marker, "data"))
            lap.compiled = self.compiled
        self.compiled = False
        return lap


@guarded("peak memory")
def peak_memory(device: torch.device) -> int | None:
    """In bytes, since the process began or the script last reset the count."""
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    read = getattr(torch.get_device_module(device), "max_memory_allocated", None)
    return None if read is None else int(read(device))
