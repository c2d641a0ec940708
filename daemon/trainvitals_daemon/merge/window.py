"""The latest merged steps: as far back as an incident can be diagnosed, and archived in full."""

from trainvitals_daemon.merge.step import MergedStep

RECENT_STEPS = 16
# Each step holds every rank's activations.
_LARGE_JOB_RANKS, _RECENT_STEPS_OF_LARGE_JOB = 256, 7


class Window(dict[int, MergedStep]):
    """By step, each in its latest revision."""

    def add(self, merged: MergedStep) -> None:
        self[merged.step] = merged
        most = _RECENT_STEPS_OF_LARGE_JOB if len(merged.ranks) > _LARGE_JOB_RANKS else RECENT_STEPS
        while len(self) > most:
            del self[min(self)]
