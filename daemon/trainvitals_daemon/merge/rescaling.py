"""Undoes hand-written clipping for gradients that could be read only at the optimizer.

Each rank sends a few elements as backward left them and as the optimizer got them. The mean over
ranks of the first is the gradient of the reported loss, so the second shows what was done since.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from trainvitals.protocol import frames
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.index import SHARD, TENSOR
from trainvitals_daemon.merge.partial import RankFrame

# Rounding in bf16 leaves a misfit of about 0.4%.
_MAX_MISFIT = 0.02


class Rescaling:
    def __init__(self, items: Sequence[RankFrame]) -> None:
        self._before: dict[tuple[int, int], list[Floats]] = defaultdict(list)
        for item in items:
            for read in item.frame.late_reads:
                for witness in read.witnesses:
                    self._before[_piece(item, witness)].append(frames.floats(witness.before))

    @np.errstate(all="ignore")
    def correction(self, item: RankFrame, read: frames.LateRead) -> float | None:
        """What to multiply the read gradients by. None if no one factor explains what happened."""
        fits, judged = [], 0
        for witness in read.witnesses:
            after = frames.floats(witness.after)
            terms = [values for values in self._before[_piece(item, witness)] if len(values) == len(after)]
            mean = np.sum(terms, axis=0) / len(terms)
            if not (np.isfinite(mean).all() and np.isfinite(after).all() and mean.any()):
                continue
            judged += 1
            factor = float(after @ mean / (mean @ mean))
            misfit = float(np.linalg.norm(after - factor * mean) / np.linalg.norm(after))
            if factor > 0 and misfit < _MAX_MISFIT:
                fits.append((factor, max(misfit, 1e-6), len(terms)))
        if not judged:
            return 1.0
        if 2 * len(fits) < judged:
            return None
        # Clipping shrinks all alike. What shrinks some further, such as experts' gradients, is meant.
        best = max(factor - misfit for factor, misfit, _ in fits)
        factor, misfit, ranks = min((fit for fit in fits if fit[0] + fit[1] >= best), key=lambda fit: fit[1])
        # More than the mean shows a job that sums over ranks.
        intended = 1 if factor <= 1 + misfit else max(ranks, factor)
        return 1.0 if abs(factor / intended - 1) <= misfit else intended / factor


def _piece(item: RankFrame, witness: frames.Witness) -> tuple[int, int]:
    return int(item.manifest[witness.entry, TENSOR]), int(item.manifest[witness.entry, SHARD])
