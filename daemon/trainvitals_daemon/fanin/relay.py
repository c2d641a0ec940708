"""One attempt on a node that forwards. It raises nothing itself, and passes on what the root says."""

from collections.abc import Collection
from dataclasses import replace

import msgspec

from trainvitals_daemon.detectors.presence import Presence
from trainvitals_daemon.fanin.messages import Roll, Sighting
from trainvitals_daemon.fanin.parcels import Packer
from trainvitals_daemon.fanin.uplink import Uplink
from trainvitals_daemon.merge.partial import FrameKey, PartialStep

_MAX_STEPS = 1 << 12


class Relay:
    def __init__(self, uplink: Uplink, packer: Packer) -> None:
        self._uplink, self._packer = uplink, packer
        # By step: the frames that have gone.
        self._sent: dict[int, set[FrameKey]] = {}

    def forward(self, partial: PartialStep, finished: Collection[int]) -> None:
        """Only what is new, so that a late log does not send the step's tensors again."""
        sent = self._sent.setdefault(partial.step, set())
        items = [item for key, item in partial.frames.items() if key not in sent]
        sent.update(partial.frames)
        if len(self._sent) > _MAX_STEPS:
            del self._sent[next(iter(self._sent))]
        # The root cannot see the later frame by which this daemon knows that a rank has finished.
        last = {item.rank: at for at, item in enumerate(items) if item.rank in finished}
        for at in last.values():
            items[at] = replace(items[at], frame=msgspec.structs.replace(items[at].frame, final=True))
        if items:
            self._uplink.post(self._packer.pack(items))

    def close(self, roll: Roll) -> None:
        self._uplink.post(msgspec.structs.replace(roll, closing=True))


def sighting(process: str, presence: Presence, now: float) -> Sighting:
    ending = presence.ending and presence.ending._replace(at=presence.ending.at - now)
    return Sighting(process, presence._replace(ending=ending))
