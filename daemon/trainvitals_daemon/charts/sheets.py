"""Every figure for which a run has data."""

from collections.abc import Iterator

import numpy as np

from trainvitals_daemon.charts import distributions, layers, residual, signals, training
from trainvitals_daemon.charts.model import Sheet
from trainvitals_daemon.charts.survey import Survey

_MAKERS = (
    training.training,
    training.position_loss,
    training.logged,
    layers.by_layer,
    residual.stack_means,
    residual.stack_layers,
    residual.stack_cycles,
    signals.scalars,
    signals.collapse,
    signals.attention,
    distributions.experts,
    distributions.histograms,
    signals.ranks,
)


def sheets_of(survey: Survey) -> Iterator[Sheet]:
    for make in _MAKERS:
        # A share of nothing is NaN, which is drawn as a gap.
        with np.errstate(all="ignore"):
            sheets = list(make(survey))
        yield from sheets
