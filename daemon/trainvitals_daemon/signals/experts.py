"""The `experts` table."""

import numpy as np

from trainvitals.protocol.selection import Selection
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.index import TensorKey
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.signals.rows import LARGEST_COUNT, number


def figures(vectors: list[Floats], key: TensorKey, selection: Selection) -> Row:
    total = np.sum(vectors, axis=0)
    is_counted = bool(((total[2:] >= 0) & (total[2:] < LARGEST_COUNT)).all())
    counts = total[2:] if is_counted else total[2:] * np.nan
    shares = counts / counts.sum()
    is_whole = is_counted and (counts == counts.round()).all()
    entropy = -(shares * np.log(np.where(shares == 0, 1, shares))).sum()
    return {
        "counts": (counts.astype(np.int64) if is_whole else counts).tolist() if is_counted else None,
        "load_entropy": number(abs(entropy) / np.log(len(counts))),
        "max_over_mean": number(shares.max() * len(counts)),
        "dead": int((counts == 0).sum()) if is_counted else None,
        "router_entropy": number(total[0] / total[1]),
    }
