"""The fixed record that describes a tensor, and its algebra.

A record is a row of float64. One merge serves chunks, micro-batches, cycles, shards and ranks.
NaN in a field means unknown, and spreads through every merge.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]

WIDTH = 10
# MEAN to MAX cover the finite elements. M2 is the sum of squared deviations from MEAN.
# A token is one row along an activation's last dimension.
COUNT, NONFINITE, ZEROS, MEAN, M2, ABS_SUM, MIN, MAX, TOKENS, TOKEN_NORM_SUM = range(WIDTH)

EMPTY = np.array([0, 0, 0, 0, 0, 0, np.inf, -np.inf, 0, 0], dtype=np.float64)
UNKNOWN = np.full(WIDTH, np.nan)


def of_values(values: NDArray[Any]) -> Floats:
    """The record of an array on the host."""
    record = EMPTY.copy()
    finite = values[np.isfinite(values)].astype(np.float64)
    record[[COUNT, NONFINITE, ZEROS]] = values.size, values.size - finite.size, np.sum(finite == 0)
    if finite.size:
        record[[MEAN, M2]] = finite.mean(), finite.var() * finite.size
        record[[ABS_SUM, MIN, MAX]] = np.abs(finite).sum(), finite.min(), finite.max()
    return record


def run_starts(sorted_keys: NDArray[Any]) -> Indices:
    """Where each run of equal keys begins."""
    changes = np.ones(len(sorted_keys), dtype=bool)
    changes[1:] = sorted_keys[1:] != sorted_keys[:-1]
    return np.flatnonzero(changes)


@np.errstate(all="ignore")
def merge_runs(records: Floats, starts: Indices) -> Floats:
    """One record for each run of consecutive rows, as if their tensors had been concatenated."""
    if len(starts) == len(records):
        return records
    finite = records[:, COUNT] - records[:, NONFINITE]
    merged = np.add.reduceat(records, starts)
    total = merged[:, COUNT] - merged[:, NONFINITE]
    merged[:, MEAN] = np.add.reduceat(records[:, MEAN] * finite, starts) / np.maximum(total, 1)
    offsets = records[:, MEAN] - np.repeat(merged[:, MEAN], np.diff(starts, append=len(records)))
    merged[:, M2] += np.add.reduceat(offsets * offsets * finite, starts)
    merged[:, MIN] = np.minimum.reduceat(records[:, MIN], starts)
    merged[:, MAX] = np.maximum.reduceat(records[:, MAX], starts)
    return merged


def merge_by_key(keys: Indices, records: Floats) -> tuple[Indices, Floats]:
    """The distinct keys in ascending order, each with the merge of its records."""
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    starts = run_starts(keys)
    return keys[starts], merge_runs(records.take(order, axis=0), starts)


@np.errstate(all="ignore")
def scaled(records: Floats, factor: float) -> Floats:
    """The records of the same tensors multiplied by a positive factor."""
    factors = np.ones(WIDTH)
    factors[[MEAN, ABS_SUM, MIN, MAX, TOKEN_NORM_SUM]] = factor
    factors[M2] = factor * factor
    return records * factors


@np.errstate(all="ignore")
def sum_of_squares(records: Floats) -> Floats:
    """Over the finite elements of each record."""
    return records[:, M2] + (records[:, COUNT] - records[:, NONFINITE]) * records[:, MEAN] ** 2


@np.errstate(all="ignore")
def rms(records: Floats) -> Floats:
    """Over the finite elements, and NaN without any."""
    return np.sqrt(sum_of_squares(records) / (records[:, COUNT] - records[:, NONFINITE]))


@np.errstate(all="ignore")
def statistics(records: Floats) -> dict[str, Floats]:
    """The columns that users see, NaN where a figure is unknown or has no meaning."""
    finite = records[:, COUNT] - records[:, NONFINITE]
    finite = np.where(finite > 0, finite, np.nan)
    # Complex tensors are read by magnitude and carry no extremes; figures that need a sign stay empty.
    signed = np.where(np.isfinite(records[:, MIN]), 1.0, np.nan)
    squares = np.where(finite > 0, sum_of_squares(records), np.nan)
    all_finite = np.where(records[:, NONFINITE] == 0, 1.0, np.nan)
    return {
        "count": records[:, COUNT],
        "zeros": records[:, ZEROS],
        "nonfinite": records[:, NONFINITE],
        "mean": records[:, MEAN] * signed,
        "var": records[:, M2] / finite * signed,
        "norm": np.sqrt(squares),
        "rms": rms(records),
        "min": records[:, MIN] * signed,
        "max": records[:, MAX] * signed,
        "abs_mean": records[:, ABS_SUM] / finite,
        "token_norm": records[:, TOKEN_NORM_SUM] / records[:, TOKENS] * all_finite,
    }
