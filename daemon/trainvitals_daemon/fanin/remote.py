"""A rank on another node, as its daemon describes it."""

from dataclasses import dataclass

from trainvitals_daemon.detectors.presence import Presence

_SILENT_SECONDS = 5.0
# After this its steps can still come, but the run is no longer shown as live for its sake.
_GIVEN_UP_SECONDS = 3600.0


@dataclass(eq=False)
class Remote:
    process: str
    seen: Presence
    heard_at: float
    # Whether its node has delivered all that it had.
    is_closed: bool = False

    def sight(self, presence: Presence, age: float, now: float) -> None:
        """`age` is how long ago the node looked."""
        if self.seen.ending is None:
            ending = presence.ending and presence.ending._replace(at=presence.ending.at + now - age)
            self.seen = presence._replace(rank=self.seen.rank, ending=ending)
        self.heard_at = now

    def has_ended(self, now: float) -> bool:
        return self.is_closed or now - self.heard_at > _GIVEN_UP_SECONDS

    def presence(self, now: float) -> Presence:
        if self.seen.ending is None and now - self.heard_at > _SILENT_SECONDS:
            return Presence(self.seen.rank, None, is_cut_off=True)
        return self.seen
