"""Turns a partial step into the figures that detectors, metrics and the archive use."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainvitals.protocol import summary
from trainvitals.protocol.catalogue import TABLES
from trainvitals.protocol.catalogue.signals import HISTOGRAM_PREFIX
from trainvitals.protocol.frames import POOLED
from trainvitals.protocol.selection import Selection
from trainvitals_daemon.merge.gather import gather
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.partial import PartialStep, RankFrame
from trainvitals_daemon.merge.scalars import RankStep, Row, merge_scalars
from trainvitals_daemon.merge.tensors import Tensors, merge_tensors
from trainvitals_daemon.merge.vectors import gather_vectors
from trainvitals_daemon.signals import audit, evidence, groups, inputs, residual
from trainvitals_daemon.signals.tables import DIGESTS, rows_by_table, table_of

# From the best to the least.
NORM_COLUMNS = {"merged": "grad_norm", "reported": "reported_grad_norm", "partial": "partial_grad_norm"}


@dataclass(frozen=True)
class MergedStep:
    """`row` is the step's row of `steps`. A step replayed from a log has only that."""

    row: Row
    tensors: Tensors | None = None
    ranks: list[RankStep] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
    selection: Selection = field(default_factory=Selection)
    # Whether the step is one whose per-tensor rows are always archived.
    is_periodic: bool = False
    # The rows of `micro_batches`.
    unpooled: Tensors | None = None
    tables: dict[str, list[Row]] = field(default_factory=dict)
    # By table: for those that are worked out only if someone asks.
    recipes: dict[str, Callable[[], Iterable[Row]]] = field(default_factory=dict)
    # For whatever its readers work out of it more than once.
    memo: dict[str, Any] = field(default_factory=dict)

    def table(self, name: str) -> list[Row]:
        """The step's rows of one of the signals' tables."""
        if name in self.recipes and name not in self.tables:
            self.tables[name] = list(self.recipes[name]())
        return self.tables.get(name, [])

    @property
    def step(self) -> int:
        return int(self.row["step"])

    def norms(self) -> dict[str, float]:
        """The gradient norms that are known, by source, the best first."""
        known = ((source, self.row.get(column)) for source, column in NORM_COLUMNS.items())
        return {source: norm for source, norm in known if norm is not None}

    def regime(self) -> Hashable:
        """The same for steps of one training phase that update the same parameter groups."""
        rates = (name for name, rate in self.row.items() if rate is not None and f"{name}/".startswith("lr/"))
        leads = (item.frame.lead for rank in self.ranks for item in rank.items)
        return frozenset(rates), next((lead for lead in leads if lead is not None), None)

    def is_nonfinite(self) -> bool:
        values = (self.row.get("loss"), self.row.get("partial_loss"), next(iter(self.norms().values()), None))
        return any(value is not None and not math.isfinite(value) for value in values)


def resolve(partial: PartialStep, index: TensorIndex, finished: Collection[int]) -> MergedStep:
    """Ranks outside `finished` may have more to send for this step, so they count as missing."""
    heard = partial.by_rank()
    by_rank = {
        rank: items
        for rank, items in heard.items()
        if rank in finished or any(it.frame.final for it in items)
    } or heard
    world_size = next(iter(heard.values()))[0].identity.world_size
    all_present = len(by_rank) == world_size
    whole_signals = _taken_by_all(by_rank) if all_present else set()

    notes: set[str] = set()
    rows, was_rescaled = gather(index, by_rank, all_present, notes)
    tensors = merge_tensors(index, rows, whole_signals, notes)
    is_pooled = index.micro_batch_of[tensors.ids] == POOLED
    tensors, unpooled = (tensors, None) if is_pooled.all() else map(tensors.where, (is_pooled, ~is_pooled))
    ranks = [RankStep.of([item for item in items if not item.is_carrier]) for items in by_rank.values()]
    latest = [rank.items[-1] for rank in ranks]
    covers_model = "grad" in whole_signals or _covers_model(latest)
    row = dict.fromkeys(TABLES["steps"]) | merge_scalars(ranks, all_present) | _norm(tensors, covers_model)
    row |= {
        "step": partial.step,
        "missing_ranks": [] if all_present else [rank for rank in range(world_size) if rank not in by_rank],
    }
    selection = latest[0].selection
    vectors = gather_vectors(
        index,
        by_rank,
        lambda signal: table_of(signal) in whole_signals,
        DIGESTS,
        # Bins cannot be scaled back.
        left_out=[f"{HISTOGRAM_PREFIX}grad"] * was_rescaled,
    )
    recipes: dict[str, Callable[[], Iterable[Row]]] = {
        "stacks": functools.partial(residual.stack_rows, tensors),
        "cycles": functools.partial(residual.cycle_rows, tensors),
        "groups": functools.partial(groups.group_rows, tensors, selection.groups, covers_model),
    }
    is_periodic = any(partial.step % item.identity.interval == 0 for item in latest)
    if any(item.frame.testimony for item in partial.frames.values()):
        is_periodic = True
        recipes |= {
            "evidence": functools.partial(evidence.evidence_rows, ranks, index, selection, was_rescaled),
            "inputs": functools.partial(inputs.input_rows, ranks),
            "audit": functools.partial(audit.summary_rows, ranks),
            "audit_details": functools.partial(audit.detail_rows, ranks),
        }
    extras = (selection, is_periodic, unpooled, rows_by_table(index, vectors, selection), recipes)
    return MergedStep(row, tensors, ranks, notes, *extras)


def _taken_by_all(by_rank: dict[int, list[RankFrame]]) -> set[str]:
    """A rank that has not yet heard of a change may mean something else by a signal, unless it is `grad`."""
    taken = [{signal for item in items for signal in item.frame.signals} for items in by_rank.values()]
    scopes = {_scope(items[0].selection) for items in by_rank.values()}
    common = set.intersection(*taken)
    return common if len(scopes) == 1 else common & {"grad"}


def _scope(selection: Selection) -> Hashable:
    return selection.interval, selection.targets, selection.parameters, selection.micro_batches


def _covers_model(items: list[RankFrame]) -> bool:
    """Whether the ranks heard are sure to have named every parameter."""
    stages = {stage for item in items if "grad" in item.frame.signals for stage in item.place.stages}
    return all(item.place.uniform for item in items) and len(stages) >= items[0].place.stage_count


def _norm(tensors: Tensors, covers_model: bool) -> Row:
    if tensors.has_nonfinite_gradient:
        return {"grad_norm": math.nan}
    gradients = tensors.of_signal("grad")
    squares = summary.sum_of_squares(gradients.records)
    if np.isnan(squares).all():
        return {}
    column = "grad_norm" if covers_model and gradients.known.all() else "partial_grad_norm"
    return {column: float(np.sqrt(np.nansum(squares)))}
