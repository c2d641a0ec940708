"""Gives CUDA tensors to the Triton kernel, once the form that they need has proved itself."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from trainvitals import notices
from trainvitals.boundary import guarded
from trainvitals.kernels.chunks import MAX_ELEMENTS, Chunks

if TYPE_CHECKING:
    from trainvitals.kernels.fused_cuda_launch import Launcher
    from trainvitals.kernels.fused_cuda_trial import Trial

PART = "fused CUDA kernel"
DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})

# Device, dtype, whether it reads a list, and the loads that it spends on a token at once (or 0).
_Form: TypeAlias = tuple[torch.device, torch.dtype, bool, int]


class FusedCuda:
    def __init__(self) -> None:
        self._proved: dict[_Form, Launcher] = {}
        self._trials: dict[_Form, Trial] = {}

    def reduce(
        self, tensors: Sequence[tuple[int, Tensor]], by_token: bool, chunks: Chunks
    ) -> list[tuple[int, Tensor]]:
        """Adds the chunks of each (row, gapless tensor) to `chunks`. Returns those that it leaves."""
        listed = len(tensors) > 1 and not by_token
        alike = defaultdict(list)
        for row, tensor in tensors:
            alike[tensor.device, tensor.dtype, listed, _lanes(tensor) if by_token else 0].append(
                (row, tensor)
            )
        left = []
        for form, members in alike.items():
            if PART not in notices.failed_parts and (launcher := self._proved.get(form) or self._prove(form)):
                launcher(members, chunks)
            else:
                left += members
        return left

    @guarded(PART)
    def _prove(self, form: _Form) -> "Launcher | None":
        trial = self._trials.get(form)
        if trial is None:
            # Triton's warnings and filters are not the trainer's concern.
            with warnings.catch_warnings(action="ignore"):
                from trainvitals.kernels.fused_cuda_trial import Trial

                trial = self._trials[form] = Trial(*form)
        if not trial.passed():
            return None
        self._proved[form] = trial.launcher
        self._trials.pop(form, None)
        return trial.launcher


def _lanes(tensor: Tensor) -> int:
    """Few classes of width, since each is compiled. A token larger than a chunk gets no norm."""
    width = tensor.shape[-1]
    if width > MAX_ELEMENTS:
        return 0
    loads = width * tensor.itemsize // 16
    return 4 if loads < 32 else 32 if loads < 256 else 128 if loads < 2048 else 512
