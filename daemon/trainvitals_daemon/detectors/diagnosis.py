"""Says where a numerical fault began: its tensor, rank, phase and batch, and layers' shares of a spike."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from trainvitals.protocol import summary
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.detectors.finding import Culprit, Finding, rank_list
from trainvitals_daemon.detectors.flows import BACKWARD, FORWARD, SIGNALS
from trainvitals_daemon.detectors.origin import OUTLYING, Origin, find_origin, usual
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.scalars import RankStep
from trainvitals_daemon.merge.step import MergedStep
from trainvitals_daemon.merge.window import Window
from trainvitals_daemon.text import printable

NONFINITE_KINDS = ("nonfinite", "skipped_steps")
NUMERICAL_KINDS = (*NONFINITE_KINDS, "grad_spike", "loss_spike", "divergence", "activation_growth")
_HEALTHY_STEPS = 5
_LAYERS_SHOWN = 5
_SAMPLES_KEPT, _SAMPLES_QUOTED = 64, 8


class Diagnosis:
    def __init__(self) -> None:
        self._recent, self._healthy = Window(), Window()
        self._latest: tuple[MergedStep, bool, Culprit] | None = None

    def remember(self, merged: MergedStep, is_healthy: bool) -> None:
        if merged.tensors is None:
            return
        is_new = merged.step not in self._recent
        self._recent.add(merged)
        if is_new and is_healthy and not merged.row.get("skipped"):
            self._healthy.add(merged)

    def explain(self, kind: str, finding: Finding, merged: MergedStep) -> Finding:
        """From the first abnormal step, and from this one if that has no answer."""
        if kind not in NUMERICAL_KINDS or merged.tensors is None:
            return finding
        since = merged.step if finding.since is None else finding.since
        healthy = [each for each in self._healthy.values() if each.step < since][-_HEALTHY_STEPS:]
        first = merged if since == merged.step else self._recent.get(since, merged)
        nonfinite = kind in NONFINITE_KINDS
        if self._latest is None or self._latest[0] is not first or self._latest[1] != nonfinite:
            self._latest = first, nonfinite, _diagnose(first, healthy, nonfinite)
        culprit = self._latest[2]
        if culprit.rank is None and first is not merged and len(merged.ranks) > 1:
            later = _diagnose(merged, healthy, nonfinite)
            culprit = culprit if later.rank is None else later
        found = {name: value for name, value in culprit._asdict().items() if value not in (None, "")}
        return finding._replace(culprit=finding.culprit._replace(**found))


def _diagnose(merged: MergedStep, healthy: Sequence[MergedStep], nonfinite: bool) -> Culprit:
    assert merged.tensors is not None
    index = merged.tensors.index
    origin = find_origin(merged, healthy, nonfinite)
    culprit = Culprit() if nonfinite else _shares(merged, healthy)
    losses = _outlying_losses(merged, healthy, nonfinite)
    ranks: list[int] = []
    if losses and (origin is None or origin.kind != FORWARD):
        ranks = [rank.number for rank in losses]
        text = "; first seen in the loss" if nonfinite else "; it began in the loss"
        culprit = culprit._replace(name="loss" if nonfinite else culprit.name, phase="forward")
    elif origin is not None:
        ranks = origin.ranks
        culprit, text = _at(origin, culprit, index, is_looped=_is_looped(origin, merged))
    else:
        text = ""
    is_everyone = len(ranks) == len(merged.ranks) and (len(ranks) > 1 or merged.row["missing_ranks"])
    if ranks and not is_everyone:
        culprit, text = culprit._replace(rank=ranks[0]), f"{text} on {rank_list(ranks)}"
    text += "" if culprit.micro_batch is None else f", micro-batch {culprit.micro_batch}"
    text += "" if culprit.cycle is None else f", cycle {culprit.cycle}"
    return _with_batch(culprit._replace(words=text + culprit.words), merged, healthy)


def _at(origin: Origin, culprit: Culprit, index: TensorIndex, is_looped: bool) -> tuple[Culprit, str]:
    key, name = index.keys[origin.tensor], index.name(origin.tensor)
    tensor = f"{SIGNALS[key.signal][1]} {name}"
    is_spike = math.isfinite(origin.ratio)
    text = (
        f"; the first outlier, at {origin.ratio:,.0f}x, is {tensor}"
        if is_spike
        else f"; first seen in {tensor}"
    )
    if origin.within is not None:
        name = index.shown(*index.layers[origin.within])
        is_block = any(it.position.stack for it in index.keys if it.layer == index.layers[origin.within][1])
        # A spike that backward had from its very start says nothing of the layer that it passed first.
        if is_spike and not is_block and culprit.name:
            name = culprit.name
        else:
            text += f", coming out of {name}"
    return culprit._replace(
        name=name,
        phase="forward" if origin.kind == FORWARD else "backward",
        micro_batch=origin.micro_batch if origin.micro_batch >= 0 and origin.kind <= BACKWARD else None,
        cycle=key.cycle if is_looped else None,
    ), text


def _is_looped(origin: Origin, merged: MergedStep) -> bool:
    assert merged.tensors is not None
    return merged.tensors.index.cycle_of[origin.tensor] >= 0 and origin.tensor in merged.tensors.ids


def _outlying_losses(merged: MergedStep, healthy: Sequence[MergedStep], nonfinite: bool) -> list[RankStep]:
    losses = [(rank, rank.loss) for rank in merged.ranks if rank.loss is not None]
    if nonfinite:
        return [rank for rank, loss in losses if not math.isfinite(loss)]
    before = [abs(rank.loss) for each in healthy for rank in each.ranks if rank.loss is not None]
    return [rank for rank, loss in losses if before and abs(loss) >= OUTLYING * max(before) > 0]


def _with_batch(culprit: Culprit, merged: MergedStep, healthy: Sequence[MergedStep]) -> Culprit:
    """Adds whether one rank's loss stands out from the others', and that rank's samples."""
    gap, worst, typical = _gap(merged)
    gaps = [_gap(each)[0] for each in healthy]
    if worst is not None and gaps and gap > max(0.25 * abs(typical), OUTLYING * max(gaps)):
        words = (
            f"; rank {worst.number}'s batch stands out, with a loss of {worst.loss:.4g} against {typical:.4g}"
        )
        culprit = culprit._replace(
            rank=worst.number if culprit.rank is None else culprit.rank, words=culprit.words + words
        )
    at_fault = [rank for rank in merged.ranks if rank.number == culprit.rank or len(merged.ranks) == 1]
    samples = [sample for rank in at_fault for item in rank.items for sample in item.frame.sample_ids]
    if not samples:
        return culprit
    quoted = ", ".join(printable(str(it)[:80]) for it in samples[:_SAMPLES_QUOTED])
    words = f"; sample_ids {quoted}{' and more' * (len(samples) > _SAMPLES_QUOTED)}"
    return culprit._replace(sample_ids=samples[:_SAMPLES_KEPT], words=culprit.words + words)


def _gap(merged: MergedStep) -> tuple[float, RankStep | None, float]:
    """How far the highest loss lies above the median of those of the ranks with other batches."""
    by_batch = {it.place.data_index: it for it in reversed(merged.ranks) if it.loss is not None}
    finite = sorted(
        (it.loss, it.number, it) for it in by_batch.values() if it.loss is not None and math.isfinite(it.loss)
    )
    if len(finite) < 2:
        return 0.0, None, 0.0
    typical = statistics.median(loss for loss, *_ in finite[:-1])
    return finite[-1][0] - typical, finite[-1][2], typical


def _shares(merged: MergedStep, healthy: Sequence[MergedStep]) -> Culprit:
    """Names the layer with most of the rise in squared norm, or its one tensor that has over half."""
    assert merged.tensors is not None
    index, squares = merged.tensors.index, _squares(merged)
    before = usual(map(_squares, healthy), len(squares))
    rise = np.nan_to_num(np.maximum(squares - np.nan_to_num(before), 0))
    if not np.nansum(before) < rise.sum() < math.inf:
        return Culprit()
    shares = rise / rise.sum()
    layer_shares = np.bincount(index.layer_of, shares)
    ranked = {
        index.shown(*index.layers[it]): layer_shares[it] for it in np.argsort(-layer_shares)[:_LAYERS_SHOWN]
    }
    top = int((shares * (index.layer_of == layer_shares.argmax())).argmax())
    layer = next(iter(ranked))
    return Culprit(
        name=index.name(top) if shares[top] > 0.5 else layer,
        shares={name: round(float(share), 4) for name, share in ranked.items() if share > 0},
        words=f"; {layer} has {ranked[layer]:.0%} of the rise, led by {index.name(top)}",
    )


def _squares(merged: MergedStep) -> Floats:
    assert merged.tensors is not None
    gradients, squares = merged.tensors.of_signal("grad"), np.full(len(merged.tensors.index.keys), np.nan)
    squares[gradients.ids] = summary.sum_of_squares(gradients.records)
    return squares
