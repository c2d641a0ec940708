"""What the signals' tables should hold, from a job's own record of its tensors, in NumPy's float64."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from tests.support.expect import describe


def calls(results, kind):
    """By (step, name, cycle), with None for all cycles: for each rank, its tensors."""
    found = defaultdict(lambda: defaultdict(list))
    for rank, result in enumerate(results):
        for step, facts in result["steps"].items():
            for forward in facts["forwards"]:
                for name, tensors in ((name, it) for (each, name), it in forward.items() if each == kind):
                    for cycle, tensor in enumerate(tensors):
                        found[step, name, cycle][rank].append(tensor)
                        found[step, name, None][rank].append(tensor)
    looped = {key[:2] for key in found if key[2]}
    return {key: list(it.values()) for key, it in found.items() if key[2] is None or key[:2] in looped}


def pooled(results, kind):
    return {key: [it for rank in ranks for it in rank] for key, ranks in calls(results, kind).items()}


def parameters(results):
    steps = results[0]["steps"]
    return {(step, name): it for step in steps for name, it in steps[step]["parameters"].items()}


def figures(arrays, by_token=False):
    return describe(*map(torch.from_numpy, arrays), by_token=by_token)


def entropy(shares):
    return -(shares * np.log(np.where(shares > 0, shares, 1))).sum(-1)


def softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def collapse(stream):
    rows = stream.reshape(-1, stream.shape[-1])
    values = np.linalg.svd(rows - rows.mean(0), compute_uv=False)
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return {
        "effective_rank": np.exp(entropy(values / values.sum())),
        "top_singular_share": values[0] / values.sum(),
        "mean_cosine": (units @ units.T)[np.triu_indices(len(rows), 1)].mean(),
    }


def histogram(values, low, high, bins):
    finite = values[np.isfinite(values)]
    return [
        int((finite < low).sum()),
        *np.histogram(finite, bins, (low, high))[0],
        int((finite > high).sum()),
    ]


def keyed(run, table, *columns):
    rows = {tuple(row[column] for column in ("step", *columns)): row for row in run.rows(table)}
    assert len(rows) == len(run.rows(table))
    return rows


def assert_rows(actual, expected, tolerance=1e-4):
    """The same rows, no more and no fewer, each with the figures expected of it."""
    assert expected
    assert set(actual) == set(expected)
    for key, row in expected.items():
        for column, value in row.items():
            allowed = value if isinstance(value, str) else pytest.approx(value, tolerance, tolerance / 100)
            assert actual[key][column] == allowed, (key, column)
