"""Every figure for which a run has data."""

from collections.abc import Iterator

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
    return (sheet for make in _MAKERS for sheet in make(survey))
