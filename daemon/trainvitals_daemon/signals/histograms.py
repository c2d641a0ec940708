"""The `histograms` table."""

import numpy as np

from trainvitals.protocol.catalogue.signals import HISTOGRAM_PREFIX
from trainvitals.protocol.selection import Selection
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.index import TensorKey
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.signals.rows import number, whole_number


def figures(vectors: list[Floats], key: TensorKey, selection: Selection) -> Row:
    (bins,) = (bins for bins in selection.histograms if HISTOGRAM_PREFIX + bins.signal == key.signal)
    total = np.sum(vectors, axis=0)
    below, *counts, above, nonfinite = map(whole_number, total.reshape(bins.bins + 3).tolist())
    return {
        "low": bins.low,
        "high": bins.high,
        "counts": counts,
        "below": below,
        "above": above,
        "nonfinite": nonfinite,
        "sampled_fraction": number(total.sum() / key.sampled_from) if key.sampled_from else 1.0,
    }
