"""Losses, learning rates, and what a clipper was given and returned."""

from torch import Tensor
from torch.optim import Optimizer

from trainvitals import notices
from trainvitals.boundary import guarded
from trainvitals.cycle.draft import ClipCall, Draft
from trainvitals.cycle.measurement import Scaled
from trainvitals.kernels.reading import Reading, snapshot
from trainvitals.layouts import dtensor

_MAX_GROUPS = 256
_MAX_CLIPS = 1024


@guarded("loss")
def add_losses(draft: Draft, roots: object, seeds: object, scale: Reading | None) -> None:
    """Takes the arguments of a backward call. A root with a gradient of its own is not a loss."""
    tensors = list(roots) if isinstance(roots, list | tuple) else [roots]
    given = list(seeds) if isinstance(seeds, list | tuple) else [seeds] * len(tensors)
    for tensor, seed in zip(tensors, given, strict=False):
        if isinstance(tensor, Tensor) and tensor.numel() == 1 and (seed is None or tensor.dim() == 0):
            if dtensor.share_of(tensor) is dtensor.WHOLE:
                draft.losses.append(Scaled(snapshot(dtensor.local(tensor)), scale))
            else:
                draft.loss_is_readable = False
                notices.note("the loss is an unreduced DTensor; give its value to trainvitals.log(loss=...).")


@guarded("lr")
def read_rates(optimizer: Optimizer, first: int, elements: list[int]) -> list[tuple[int, int, Reading]]:
    """Groups are numbered from `first`."""
    groups = zip(range(first, _MAX_GROUPS), optimizer.param_groups, elements, strict=False)
    return [
        (index, size, snapshot(group["lr"])) for index, group, size in groups if group.get("lr") is not None
    ]


@guarded("clipping")
def add_clip(draft: Draft, threshold: float, norm: Tensor | float | None) -> None:
    share = dtensor.share_of(norm)
    reading = None
    if norm is not None and (share.terms == 1 or share.reduction == "norm2"):
        reading = snapshot(dtensor.local(norm) if isinstance(norm, Tensor) else norm)
    if len(draft.clips) < _MAX_CLIPS:
        draft.clips.append(ClipCall(threshold, reading, share.term, share.terms))
