"""Compares one compiled form of the Triton kernel with the portable path, without waiting for it."""

import numpy as np
import torch
from torch import Tensor

from trainvitals.kernels import portable
from trainvitals.kernels.chunks import Chunks
from trainvitals.kernels.fused_cuda_launch import Launcher, upload
from trainvitals.kernels.reading import Reading, Transfer
from trainvitals.protocol import summary

_TOLERANCE = 1e-4


class Trial:
    def __init__(self, device: torch.device, dtype: torch.dtype, listed: bool, lanes: int) -> None:
        self.launcher = Launcher(device, dtype, listed, lanes)
        # Wide enough for a first, a middle and a last tile.
        width = (3 * lanes or 1000) * 16 // dtype.itemsize
        tokens = 512 // lanes + 1 if lanes else 5
        values = _awkward_values(tokens * width, dtype)
        fused, plain = Chunks(), Chunks()
        self.launcher(_samples(upload(values, device), tokens, width), fused)
        portable.reduce(_samples(values, tokens, width), lanes > 0, plain)
        self._actual, self._expected = _records(fused), _records(plain)
        self._transfer = Transfer([self._actual])

    def passed(self) -> bool:
        """False until the results arrive. Raises if they are wrong."""
        if not self._transfer.arrived():
            return False
        self._transfer.finish()
        actual, expected = (summary.statistics(side.value) for side in (self._actual, self._expected))
        for column, values in expected.items():
            exact = column in ("count", "zeros", "nonfinite", "min", "max")
            if not np.allclose(actual[column], values, 0 if exact else _TOLERANCE, 0, equal_nan=True):
                raise ArithmeticError(f"its {column} differs from that of the portable path")
        return True


def _awkward_values(size: int, dtype: torch.dtype) -> Tensor:
    """Rows with zeros and both signs, a narrow spread, tiny values, and a few that need more passes."""
    wave = np.sin(np.arange(size)) + 0.25
    limits = torch.finfo(dtype)
    rows = np.stack([np.where(np.abs(wave) < 0.1, 0, wave), 1 + wave / 100, wave * limits.tiny**0.7, wave])
    rows[3, [5, 6, 7, 8]] = np.nan, np.inf, -np.inf, limits.max / 2
    return torch.from_numpy(rows).to(dtype)


def _samples(values: Tensor, tokens: int, width: int) -> list[tuple[int, Tensor]]:
    misaligned = values[0, 1 : 1 + tokens * (width - 1)]
    return list(enumerate(row.view(tokens, -1) for row in (*values, misaligned)))


def _records(chunks: Chunks) -> Reading:
    return Reading.later(chunks.results, lambda arrays: chunks.merge(arrays)[1])
