"""A step that was applied had a loss or a gradient that is NaN or infinite."""

from trainvitals_daemon.detectors.finding import UNSEEN, Finding, Verdict
from trainvitals_daemon.detectors.readings import read
from trainvitals_daemon.detectors.track import SUSTAINED, Streak
from trainvitals_daemon.merge.step import MergedStep, Origin

# In the order in which a step computes them.
_SIGNALS = {
    "activation": ("forward", "the output of"),
    "activation_grad": ("backward", "the gradient at the output of"),
    "grad_local": ("backward", "the unreduced gradient of"),
    "grad": ("backward", "the gradient of"),
}


class Nonfinite:
    kind = "nonfinite"
    follows = ()

    def __init__(self) -> None:
        self._streak = Streak()

    def judge(self, merged: MergedStep, is_revision: bool) -> Verdict:
        loss, norms = read(merged)
        if loss is None and not norms:
            return UNSEEN
        # Loss scaling overflows now and then by design. A masked -inf in an activation alone is no fault.
        skipped = merged.row.get("skipped")
        streak, _ = self._streak.count(merged.step, is_revision, not skipped and merged.is_nonfinite())
        if not streak:
            return None
        # Many logs show such an overflow without saying that the step was skipped.
        if skipped is None and not merged.ranks and loss and loss.usable and streak < SUSTAINED:
            return Finding(
                "warning", "the gradient norm is not finite; loss scaling may have skipped the step"
            )
        return locate(merged, "loss or gradient is not finite")


def locate(merged: MergedStep, what: str) -> Finding:
    """Names the earliest non-finite tensor, and its rank unless every rank began there."""
    if merged.tensors is None:
        return Finding("critical", what)
    index = merged.tensors.index

    def position(origin: Origin) -> tuple[int, int, int]:
        key = index.keys[origin.tensor]
        # Tensors are numbered as first computed, except that gradients at outputs run against the stages.
        return (
            list(_SIGNALS).index(key.signal),
            key.stage if key.signal == "activation" else -key.stage,
            origin.tensor,
        )

    origins = [origin for origin in merged.origins if index.keys[origin.tensor].signal in _SIGNALS]
    if not origins:
        return Finding("critical", what)
    first = min(origins, key=position)
    phase, of = _SIGNALS[index.keys[first.tensor].signal]
    sharing = sum(position(origin)[:2] == position(first)[:2] for origin in origins)
    alone = sharing < len(merged.ranks) or (len(merged.ranks) == 1 and not merged.row["missing_ranks"])
    name = index.name(first.tensor)
    message = f"{what}; first seen in {of} {name}" + (f" on rank {first.rank}" if alone else "")
    return Finding("critical", message, name, first.rank if alone else None, phase)
