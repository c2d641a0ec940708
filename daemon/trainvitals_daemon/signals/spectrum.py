"""The `spectrum` table."""

import numpy as np

from trainvitals.protocol.selection import Selection
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.index import TensorKey
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.signals.rows import number

_MAX_STEPS = 256


def digest(found: Floats) -> Floats:
    """The squared Frobenius and spectral norms, from the former and Lanczos's coefficients."""
    if not (len(found) % 2 and 1 < len(found) < 2 * _MAX_STEPS and np.isfinite(found).all()):
        return np.full(2, np.nan)
    tridiagonal = np.diag(found[1::2]) + np.diag(found[2:-1:2], -1)
    return np.array([found[0], np.linalg.eigvalsh(tridiagonal)[-1]])


def figures(vectors: list[Floats], key: TensorKey, selection: Selection) -> Row:
    ((squares, top),) = vectors
    return {"spectral_norm": number(np.sqrt(top)), "stable_rank": number(squares / top)}
