"""The `collapse` table: measures of each sample of tokens, averaged over ranks."""

import math

import numpy as np

from trainvitals.protocol.selection import Selection
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.index import TensorKey
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.signals.rows import number

_MAX_ROWS = 256
_NAMES = ("effective_rank", "top_singular_share", "mean_cosine")


@np.errstate(all="ignore")
def digest(packed: Floats) -> Floats:
    """The rows and the three measures, from a width and the Gram matrix of centred rows and their mean."""
    side = (math.isqrt(max(8 * len(packed) - 7, 1)) - 1) // 2
    rows = side - 1
    if not (
        2 <= rows <= _MAX_ROWS and len(packed) == 1 + side * (side + 1) // 2 and np.isfinite(packed).all()
    ):
        return np.array([rows, np.nan, np.nan, np.nan])
    gram = np.zeros((side, side))
    gram[np.tri(side, dtype=bool)] = packed[1:]
    centred, with_mean, of_mean = gram[:-1, :-1], gram[-1, :-1], gram[-1, -1]
    return np.array([rows, *_rank_and_top(centred, packed[0]), _mean_cosine(centred, with_mean, of_mean)])


def figures(vectors: list[Floats], key: TensorKey, selection: Selection) -> Row:
    samples = np.array(vectors)
    means = dict(zip(_NAMES, map(number, samples[:, 1:].mean(0)), strict=True))
    return {"rows": int(samples[:, 0].min())} | means


def _rank_and_top(lower: Floats, width: float) -> tuple[float, float]:
    squares = np.linalg.eigvalsh(lower)[::-1]
    # Rounding scatters the eigenvalues that should be 0 to both sides, and a root would magnify them.
    noise = max(-2 * squares[-1], 0)
    squares = squares[: int(min(len(lower) - 1, width))]
    values = np.sqrt(squares[squares > noise])
    if not len(values):
        # The rows are all the same.
        return 0.0, math.nan
    shares = values / values.sum()
    return math.exp(-(shares * np.log(shares)).sum()), shares[0]


def _mean_cosine(lower: Floats, with_mean: Floats, of_mean: float) -> float:
    """A row of zeros has no direction, and is left out."""
    products = lower + np.tril(lower, -1).T + with_mean + with_mean[:, None] + of_mean
    lengths = products.diagonal()
    inverse = np.where(lengths > 1e-6 * of_mean, lengths**-0.5, 0)
    rows = np.count_nonzero(inverse)
    return float(np.clip((inverse @ products @ inverse - rows) / np.float64(rows * (rows - 1)), -1, 1))
