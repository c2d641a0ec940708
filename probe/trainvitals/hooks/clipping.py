"""torch's gradient clippers."""

from typing import Any

import torch.nn.utils
from torch import Tensor
from torch.nn.utils import clip_grad

from trainvitals import private
from trainvitals.hooks import patches, state

PART = "clipping"


def install() -> None:
    if hasattr(clip_grad, private.CLIP_WITH_NORM):
        _patch(private.CLIP_WITH_NORM, "clip_grads_with_norm_", before=_before_scaling)
    else:
        _patch("clip_grad_norm_", "clip_grad_norm_", before=before_clipper, after=_after_clipper)
    _patch("clip_grad_value_", "clip_grad_value_", before=before_clipper)
    patches.once_imported("torch.distributed.fsdp.fully_sharded_data_parallel", PART, _patch_fsdp)


def before_clipper(*_args: Any, **_kwargs: Any) -> None:
    state.session.before_clip()


def _patch(name: str, public_name: str, **hooks: Any) -> None:
    patches.replace(torch.nn.utils, public_name, patches.surround(clip_grad, name, PART, **hooks))


def _patch_fsdp(module: Any) -> None:
    patches.surround(module.FullyShardedDataParallel, "clip_grad_norm_", PART, before_clipper, _after_clipper)


def _before_scaling(
    parameters: object, max_norm: float, total_norm: Tensor, *_args: Any, **_kwargs: Any
) -> None:
    state.session.before_clip()
    _report(max_norm, total_norm)


def _after_clipper(_: None, norm: Any, *args: Any, **kwargs: Any) -> None:
    if norm is not patches.FAILED:
        _report(kwargs["max_norm"] if "max_norm" in kwargs else args[1], norm)


def _report(threshold: float | Tensor, norm: Tensor) -> None:
    # Reading a threshold that lives on the device would sync.
    on_device = isinstance(threshold, Tensor) and not threshold.is_cpu
    state.session.clipped(float("nan") if on_device else float(threshold), norm)
