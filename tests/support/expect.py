"""Independent float64 statistics, and comparisons of the archive with them."""

import numpy as np
import pytest


def describe(*tensors, by_token=False):
    """The columns of a `tensors` row for the concatenation of these tensors."""
    arrays = [tensor.detach().double().numpy() for tensor in tensors]
    values = np.concatenate([array.ravel() for array in arrays])
    finite = values[np.isfinite(values)]
    row = {"count": values.size, "zeros": int((values == 0).sum()), "nonfinite": values.size - finite.size}
    row |= dict.fromkeys(("mean", "var", "norm", "rms", "min", "max", "abs_mean", "token_norm"))
    if finite.size:
        row |= {"mean": finite.mean(), "var": finite.var(), "min": finite.min(), "max": finite.max()}
        row |= {"norm": np.linalg.norm(finite), "rms": np.sqrt(np.mean(finite**2))}
        row["abs_mean"] = np.abs(finite).mean()
    if by_token and finite.size == values.size > 0:
        row["token_norm"] = np.concatenate([np.linalg.norm(a, axis=-1).ravel() for a in arrays]).mean()
    return row


def assert_row(row, expected, tolerance, label="", exact_zeros=True):
    """A mean or an extreme near zero is judged against the size of the elements."""
    size = expected["rms"] or 0
    slack = {"mean": size, "min": size, "max": size, "var": size**2 * tolerance}
    for column, value in expected.items():
        if value is None or column in ("count", "nonfinite") or (column == "zeros" and exact_zeros):
            assert row[column] == value, (label, column, row[column], value)
        elif column != "zeros":
            allowed = pytest.approx(
                value, rel=tolerance * (1 + (column == "var")), abs=tolerance * slack.get(column, 0)
            )
            assert row[column] == allowed, (label, column, row[column], value)


def assert_tensors(actual, expected, tolerance=1e-4, signals=None):
    """The same rows, no more and no fewer, with the same figures.

    `residual` and `update` are compared only with a reference that has them.
    """
    unchecked = {"residual", "update"} - {key[1] for key in expected}
    actual, expected = (
        {key: row for key, row in rows.items() if key[1] in (signals or {key[1]} - unchecked)}
        for rows in (actual, expected)
    )
    assert expected
    assert set(actual) == set(expected)
    for key, row in expected.items():
        # A change is rounded like the weight that it is added to, which is hundreds of times larger.
        allowed = max(tolerance, 5e-3) if key[1] == "update" else tolerance
        assert_row(actual[key], row, allowed, key, exact_zeros=allowed <= 1e-4)


def assert_steps(outcome, reference, tolerance=1e-4, columns=("loss", "grad_norm", "tokens", "lr")):
    assert outcome.column("step") == [row["step"] for row in reference["steps"]]
    assert outcome.column("missing_ranks") == [[]] * len(reference["steps"])
    for column in columns:
        expected = [row[column] for row in reference["steps"]]
        assert outcome.column(column) == pytest.approx(expected, rel=tolerance), column


def assert_unharmed(probed, bare):
    """Weights, random state and the number of collectives, on every rank."""
    assert [result["state"] for result in probed.results] == [result["state"] for result in bare.results]
