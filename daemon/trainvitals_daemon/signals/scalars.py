"""The `scalars` table."""

import numpy as np

from trainvitals.protocol.selection import Selection, matches
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.index import TensorKey
from trainvitals_daemon.merge.scalars import Row

_TRANSFORMS = {
    "softplus": lambda values: np.logaddexp(0, values),
    "sigmoid": lambda values: np.exp(-np.logaddexp(0, -values)),
}


def figures(vectors: list[Floats], key: TensorKey, selection: Selection) -> Row:
    values = np.concatenate(vectors)
    transform = next((name for name in _TRANSFORMS if matches(key.name, getattr(selection, name))), None)
    return {
        "values": values.tolist(),
        "transform": transform,
        "transformed": _TRANSFORMS[transform](values).tolist() if transform else None,
    }
