"""The `histograms` signal. A vector counts elements below the range, per bin, above, and not finite."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.measurement import Measurement, Vectors
from trainvitals.cycle.trainee import Stepping
from trainvitals.kernels.counting import histogram
from trainvitals.kernels.pieces import at_least_single, pieces
from trainvitals.kernels.reading import Reading, fetched
from trainvitals.kernels.summarise import with_scales
from trainvitals.protocol.catalogue.signals import ADAM_QUOTIENTS, HISTOGRAM_PREFIX
from trainvitals.protocol.selection import Bins
from trainvitals.signals.collector import Collector
from trainvitals.transport.manifest import Manifest

SIGNAL = "histograms"


@guarded(SIGNAL)
def of_tensors(
    manifest: Manifest,
    bins: Bins,
    entries: list[int],
    tensors: Sequence[Tensor | None],
    scale: Reading | None,
) -> tuple[Vectors]:
    """For tensors that another signal is reading under `entries`."""
    readable = with_scales(tensors, scale)
    signal = HISTOGRAM_PREFIX + bins.signal
    own = [manifest.id_of(manifest.entries[entries[at]]._replace(signal=signal)) for at in readable]
    counts = [histogram([tensor], bins, factor) for tensor, factor in readable.values()]
    return (Vectors(own, fetched(counts), summed=bins.signal.startswith(("activation", "residual"))),)


class AdamQuotients(Collector):
    """m / (sqrt(v) + eps) and m / sqrt(v), which exist nowhere as tensors."""

    signals = (SIGNAL,)

    @guarded(SIGNAL)
    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        wanted = [bins for bins in self.session.panel.selection.histograms if bins.signal in ADAM_QUOTIENTS]
        groups = (group for optimizer in stepping.optimizers for group in optimizer.param_groups)
        epsilons = {id(tensor): group.get("eps") for group in groups for tensor in group["params"]}
        for bins in wanted:
            holdings, counts = [], []
            for held, state in zip(stepping.trainee.chosen, self.states_of(stepping), strict=True):
                first, second = (held.values_of(state.get(key)) for key in ("exp_avg", "exp_avg_sq"))
                epsilon = epsilons.get(id(held.tensor)) if bins.signal == "adam_update" else 0
                if first is not None and second is not None and isinstance(epsilon, int | float):
                    holdings.append(held)
                    counts.append(histogram(_quotients(first, second, epsilon), bins))
            entries = self.entries_of(HISTOGRAM_PREFIX + bins.signal, holdings)
            draft.measurements.append(Measurement.of(Vectors(entries, fetched(counts))))


def _quotients(first: Tensor, second: Tensor, epsilon: float) -> Iterator[Tensor]:
    for moment, squares in pieces([first, second]):
        yield moment / at_least_single(squares).sqrt().add_(epsilon)
