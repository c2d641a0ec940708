"""A step that was applied had a loss or a gradient that is NaN or infinite."""

from trainvitals_daemon.detectors.finding import Finding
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

    def judge(self, merged: MergedStep, is_revision: bool) -> Finding | None:
        # Loss scaling overflows now and then by design. A masked -inf in an activation alone is no fault.
        if merged.row.get("skipped") or not merged.is_nonfinite():
            return None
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
