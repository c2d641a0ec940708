"""How evenly each router spread its tokens, lately."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from msgspec import Struct

from trainvitals.protocol.selection import Selection
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.archive.columns import best_known
from trainvitals_daemon.archive.reader import Run
from trainvitals_daemon.merge.index import TensorKey
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.signals import experts

_LATE_SHARE, _MOST_STEPS = 0.1, 200


class Balance(Struct):
    name: str
    cycle: int | None
    counts: list[float]
    load_entropy: float | None
    max_over_mean: float | None
    dead: int
    partial: bool


class Experts(Struct):
    """Tokens are added up over these steps. The least even router comes first."""

    first_step: int
    last_step: int
    routers: list[Balance]


@np.errstate(all="ignore")
def load_figures(counts: Sequence[float] | Floats) -> Row:
    """The columns of `experts` that follow from the counts, by the daemon's own formulas."""
    no_logits = [0.0, 0.0]
    key = TensorKey("experts", 0, "", 0, None, "")
    return experts.figures([np.concatenate([no_logits, counts])], key, Selection())


def experts_of(run: Run, steps: pl.DataFrame) -> Experts | None:
    """Over the last tenth of the steps, and at most 200. One step alone has too few tokens to tell."""
    late = steps.filter(attempt=steps["attempt"][-1]).tail(
        min(int(len(steps) * _LATE_SHARE) + 1, _MOST_STEPS)
    )
    first, last = late["step"][0], late["step"][-1]
    totals: dict[tuple[str, int | None, int], Floats] = {}
    partial = set()
    for chunk in run.between(first, last).chunks("experts", columns=["name", "cycle", "counts", "partial"]):
        rows = best_known(chunk.filter(attempt=late["attempt"][0])).drop_nulls("counts")
        for name, cycle, counts, is_partial in rows.select("name", "cycle", "counts", "partial").iter_rows():
            key = name, cycle, len(counts)
            totals[key] = totals.get(key, 0) + np.array(counts)
            if is_partial:
                partial.add(key)
    # Pooling a router's cycles would hide one that has collapsed.
    looping = {name for name, cycle, _ in totals if cycle is not None}
    routers = [
        _balance(key[0], key[1], counts, key in partial)
        for key, counts in totals.items()
        if key[1] is not None or key[0] not in looping
    ]
    routers.sort(key=lambda router: 1 if router.load_entropy is None else router.load_entropy)
    return Experts(first, last, routers) if routers else None


def _balance(name: str, cycle: int | None, counts: Floats, partial: bool) -> Balance:
    figures = load_figures(counts)
    del figures["router_entropy"]
    return Balance(name, cycle, **figures, partial=partial)
