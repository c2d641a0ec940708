"""What a signal is to the step cycle, and how it names what it reads."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from trainvitals.cycle.draft import Draft
from trainvitals.cycle.measurement import Measurement, Scaled
from trainvitals.cycle.trainee import Stepping
from trainvitals.kernels.reading import Reading
from trainvitals.layouts import dtensor
from trainvitals.layouts.holding import Holding
from trainvitals.layouts.world import rank_and_world_size
from trainvitals.protocol.frames import Entry
from trainvitals.structure.sites import Site

if TYPE_CHECKING:
    from trainvitals.cycle.session import Session


class Collector:
    """Each event that it overrides is `guarded` under its signal's name, so that it fails alone."""

    signals: ClassVar[tuple[str, ...]] = ()

    def __init__(self, session: "Session") -> None:
        self.session = session

    def is_on(self) -> bool:
        return not self.session.panel.signals.isdisjoint(self.signals)

    def arrange(self, sites: Sequence[Site]) -> None:
        """Chooses the calls to watch. While it is off, it is given no sites."""

    def before_step(self, stepping: Stepping) -> None:
        """On a step that may be a periodic one, with the gradients as the optimizer gets them."""

    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        """On a periodic step."""

    def entry_of(self, signal: str, site: Site, cycle: int, tensor: Tensor | None = None) -> int:
        """For something pooled over the ranks that are fed different samples."""
        share = dtensor.share_of(tensor)
        entry = site.entries.get((signal, cycle)) if share is dtensor.WHOLE else None
        if entry is None:
            registry = self.session.registry
            # Peers whose pieces are known to differ report under their own ranks.
            known_piece = share.shards == dtensor.mesh_size(tensor) > 1
            shard = rank_and_world_size()[0] if known_piece else registry.place.data_index
            maybe_split = registry.tensor_parallel and not known_piece
            entry = self.session.meter.manifest.id_of(
                Entry(signal, site.name, cycle, site.stage, shard, 0, maybe_split, site.layer, site.position)
            )
            if share is dtensor.WHOLE:
                site.entries[signal, cycle] = entry
        return entry

    def measure(
        self,
        signal: str,
        site: Site,
        cycle: int,
        tensor: Tensor,
        scale: Reading | None = None,
        known: Scaled | None = None,
    ) -> Measurement:
        """The record of something that flows through a site."""
        share = dtensor.share_of(tensor)
        by_token = site.whole_tokens and not share.splits_last_dimension and tensor.dim() > 0
        local = dtensor.local(tensor) if share.terms == 1 else None
        entry = self.entry_of(signal, site, cycle, tensor)
        return self.session.meter.measure(signal, [entry], [local], scale, by_token, known)

    def entries_of(self, signal: str, holdings: Sequence[Holding]) -> list[int]:
        return [self.session.meter.manifest.id_of(holding.entry(signal)) for holding in holdings]

    def states_of(
        self, stepping: Stepping, holdings: Sequence[Holding] | None = None
    ) -> list[dict[Any, Any]]:
        """The state of each, or each chosen one, kept by its own optimizer or by one that this steps."""
        nested = [optimizer for trainee, optimizer in self.session.registry.live() if trainee.nested]
        # Hashing a tensor runs Python code; looking up its id does not.
        by_id = {
            id(tensor): state
            for optimizer in (*nested, *stepping.optimizers)
            for tensor, state in optimizer.state.items()
            if state
        }
        return [
            by_id.get(id(holding.tensor), {})
            for holding in (stepping.trainee.chosen if holdings is None else holdings)
        ]
