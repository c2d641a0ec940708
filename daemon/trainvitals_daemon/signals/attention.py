"""The `attention` table."""

import numpy as np

from trainvitals.protocol.selection import Selection
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.index import TensorKey
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.signals.rows import number


def figures(vectors: list[Floats], key: TensorKey, selection: Selection) -> Row:
    highs, lows, entropies, counted, read, queries = np.array(vectors).T
    # Some models subtract each query's top logit before the softmax, which hides it.
    is_shifted = highs.max() == lows.min() == 0
    return {
        "max_logit": float(highs.max()) if counted.sum() and not is_shifted else None,
        "entropy": number(entropies.sum() / counted.sum()),
        "sampled_fraction": number(read.sum() / queries.sum()),
    }
