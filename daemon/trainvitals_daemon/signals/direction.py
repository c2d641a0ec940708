"""The `direction` table."""

import numpy as np

from trainvitals.protocol.selection import Selection
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.index import TensorKey
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.signals.rows import number


def figures(vectors: list[Floats], key: TensorKey, selection: Selection) -> Row:
    elements, agreeing, opposing = np.sum(vectors, axis=0)
    return {"agreeing": number(agreeing / elements), "opposing": number(opposing / elements)}
