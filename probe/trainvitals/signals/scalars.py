"""The `scalars` signal: the values of tiny learnable parameters, such as gates and residual scales."""

from trainvitals import notices
from trainvitals.boundary import guarded
from trainvitals.cycle.draft import Draft
from trainvitals.cycle.measurement import Measurement, Vectors
from trainvitals.cycle.trainee import Stepping
from trainvitals.kernels.pieces import at_least_single
from trainvitals.kernels.reading import fetched
from trainvitals.protocol.selection import matches
from trainvitals.signals.collector import Collector

SIGNAL = "scalars"
_TINY = 64
# For one that a glob in `softplus` or `sigmoid` asks for.
_NAMED = 1024
_MAX_PARAMETERS = 1024


class Scalars(Collector):
    signals = (SIGNAL,)

    @guarded(SIGNAL)
    def after_step(self, stepping: Stepping, draft: Draft) -> None:
        selection = self.session.panel.selection
        globs = (*selection.softplus, *selection.sigmoid)
        tiny = [
            held
            for held in stepping.trainee.chosen
            if (held.elements <= _TINY and not held.is_ordinary)
            or (globs and held.elements <= _NAMED and matches(held.name, globs))
        ]
        if len(tiny) > _MAX_PARAMETERS:
            notices.note(f"`scalars` takes an optimizer's first {_MAX_PARAMETERS} tiny parameters.")
        pairs = ((held, held.values_of(held.tensor)) for held in tiny[:_MAX_PARAMETERS] if held.in_order)
        values = {held: at_least_single(it).clone() for held, it in pairs if it is not None}
        lengths = [tensor.numel() for tensor in values.values()]
        vectors = Vectors(self.entries_of(SIGNAL, list(values)), fetched(list(values.values())), lengths)
        draft.measurements.append(Measurement.of(vectors))
