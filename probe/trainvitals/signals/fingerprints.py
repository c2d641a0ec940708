"""Checksums of the weights that other ranks hold copies of. They are part of the `param` signal."""

import torch

from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.trainee import Stepping
from trainvitals.kernels.bits import checksum
from trainvitals.kernels.reading import fetched
from trainvitals.layouts.world import rank_and_world_size
from trainvitals.signals.collector import Collector


class Fingerprints(Collector):
    signals = ("param",)

    @guarded("replica fingerprints")
    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        place = self.session.registry.place
        stage_ranks = rank_and_world_size()[1] * len(place.stages) // place.stage_count
        copied = (
            held for held in stepping.trainee.chosen if place.data_ranks > 1 and held.shards < stage_ranks
        )
        by_device: dict[torch.device, dict[int, torch.Tensor]] = {}
        for held in copied:
            if (values := held.values_of(held.tensor)) is not None and values.numel():
                (entry,) = self.entries_of("param", [held])
                by_device.setdefault(values.device, {})[entry] = checksum(values)
        for sums in by_device.values():
            draft.fingerprints.append((list(sums), fetched([torch.stack(list(sums.values())).long()])))
