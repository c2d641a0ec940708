"""Turns what a device kernel leaves for each chunk of a tensor into records, on the host."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from trainvitals.kernels.reading import Array
from trainvitals.protocol import summary
from trainvitals.protocol.summary import Floats, Indices

# Per chunk: finite elements, zeros, min, max, a scale, and then in units of that scale: a centre near
# the mean, the sum of deviations from it and of their squares, of magnitudes, and of token norms.
COLUMNS = 10
# Counts travel as float32, which is exact up to here.
MAX_ELEMENTS = 1 << 24


class Chunks:
    def __init__(self) -> None:
        self.results: list[Tensor] = []
        self._layouts: list[tuple[Sequence[int] | Indices, int | Indices, int]] = []

    def add(self, result: Tensor, rows: Sequence[int] | Indices, sizes: int | Indices, width: int) -> None:
        """Each chunk belongs to the tensor in `rows` and has `sizes` elements, in tokens of `width`."""
        self.results.append(result if result.dim() == 1 else result.view(-1))
        self._layouts.append((rows, sizes, width))

    @np.errstate(all="ignore")
    def merge(self, arrays: list[Array]) -> tuple[Indices, Floats]:
        """The tensors' rows and their records, given `results` as they arrived on the host."""
        rows = np.concatenate([rows for rows, _, _ in self._layouts])
        sizes = np.concatenate([np.broadcast_to(sizes, len(rows)) for rows, sizes, _ in self._layouts])
        widths = np.concatenate([np.full(len(rows), width) for rows, _, width in self._layouts])
        table = np.concatenate(arrays, dtype=np.float64).reshape(-1, COLUMNS)
        finite, zeros, low, high, scale, centre, residual, squares, magnitudes, token_norms = table.T
        offset = residual / np.maximum(finite, 1)
        records = np.empty((len(table), summary.WIDTH))
        records[:, summary.COUNT] = sizes
        records[:, summary.NONFINITE] = sizes - finite
        records[:, summary.ZEROS] = zeros
        records[:, summary.MEAN] = (centre + offset) * scale
        records[:, summary.M2] = np.where(
            low < high, np.maximum(squares - residual * offset, 0) * scale**2, 0
        )
        records[:, summary.ABS_SUM] = magnitudes * scale
        records[:, summary.MIN] = np.where(finite > 0, low, np.inf)
        records[:, summary.MAX] = np.where(finite > 0, high, -np.inf)
        records[:, summary.TOKENS] = np.where(widths > 0, sizes / widths, 0)
        records[:, summary.TOKEN_NORM_SUM] = np.where(widths > 0, token_norms * scale, 0)
        return summary.merge_by_key(rows, records)
