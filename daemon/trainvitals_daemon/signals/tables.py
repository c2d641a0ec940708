"""Turns a step's vectors into rows of the signals' tables."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from trainvitals.protocol.catalogue.signals import HISTOGRAM_PREFIX
from trainvitals.protocol.selection import Selection
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.index import TensorIndex, TensorKey
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.vectors import Heard
from trainvitals_daemon.signals import (
    attention,
    collapse,
    collectives,
    direction,
    experts,
    histograms,
    scalars,
    spectrum,
)
from trainvitals_daemon.signals.rows import finished

# Given all of one entry's vectors. It raises ValueError or IndexError for ones that no probe would send.
Figures: TypeAlias = Callable[[list[Floats], TensorKey, Selection], Row]

_FIGURES: dict[str, Figures] = {
    module.__name__.rpartition(".")[2]: module.figures
    for module in (attention, collapse, collectives, direction, experts, histograms, scalars, spectrum)
}
DIGESTS = {"collapse": collapse.digest, "spectrum": spectrum.digest}


def table_of(signal: str) -> str:
    return "histograms" if signal.startswith(HISTOGRAM_PREFIX) else signal


def is_additive(signal: str) -> bool:
    """Whether its figures depend only on the sum of the vectors."""
    return table_of(signal) in ("experts", "histograms")


@np.errstate(all="ignore")
def rows_by_table(
    index: TensorIndex, heard: Mapping[int, Heard], selection: Selection
) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = defaultdict(list)
    for tensor, (vectors, known) in _with_pools(index, heard):
        key = index.keys[tensor]
        table = table_of(key.signal)
        try:
            figures = _FIGURES[table](vectors, key, selection)
        except (KeyError, ValueError, IndexError):
            continue
        labels = {
            "signal": key.signal.removeprefix(HISTOGRAM_PREFIX),
            "name": index.name(tensor),
            "cycle": None if key.cycle < 0 else key.cycle,
            "rank": key.rank,
            "stack": key.position.stack or None,
            "part": key.position.part or None,
        }
        # A rank's own call lacks nothing, whichever other ranks report.
        tables[table].append(finished(table, labels, figures, known or table == "collectives"))
    return dict(tables)


def _with_pools(index: TensorIndex, heard: Mapping[int, Heard]) -> Iterator[tuple[int, Heard]]:
    """As in `tensors`, a module that ran once per forward has only the row that pools its calls."""
    pools: dict[int, list[int]] = defaultdict(list)
    for tensor in heard:
        is_call = index.keys[tensor].signal == "collectives"
        pools[tensor if is_call else int(index.pool_of[tensor])].append(tensor)
    for pool, members in pools.items():
        vectors = [values for tensor in members for values in heard[tensor].vectors]
        yield pool, Heard(vectors, all(heard[tensor].known for tensor in members))
        cycles = [tensor for tensor in members if tensor != pool]
        if any(index.cycle_of[tensor] > 0 for tensor in cycles):
            yield from ((tensor, heard[tensor]) for tensor in cycles)
