import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainvitals.protocol import summary

pieces = st.lists(st.lists(st.floats(width=32) | st.just(0.0), max_size=8), min_size=1, max_size=6)


def merged(records):
    return summary.merge_runs(np.array(records), np.array([0]))[0]


def assert_close(actual, expected):
    size = np.nan_to_num(np.abs(expected[[summary.MIN, summary.MAX]]), posinf=0).max()
    slack = np.zeros(summary.WIDTH)
    slack[[summary.MEAN, summary.M2]] = 1e-12 * size, 1e-12 * size**2
    assert np.isclose(actual, expected, rtol=1e-9, atol=slack).all(), (actual, expected)


@given(pieces, st.integers(1, 6))
def test_merging_in_any_grouping_equals_the_whole(pieces, cut):
    records = [summary.of_values(np.array(piece)) for piece in pieces]
    whole = summary.of_values(np.array([value for piece in pieces for value in piece]))
    assert_close(merged(records[::-1]), whole)
    assert_close(merged([merged(records[:cut]), *records[cut:]]), whole)


@given(st.lists(st.floats(width=32), max_size=20), st.sampled_from([2.0**-16, 3.0]))
def test_scaling_a_record_equals_scaling_its_tensor(values, factor):
    assert_close(
        summary.scaled(summary.of_values(np.array(values)), factor),
        summary.of_values(np.array(values) * factor),
    )


def test_statistics_leave_out_what_is_not_finite():
    figures = summary.statistics(summary.of_values(np.array([3, -4, 0, np.nan, np.inf]))[None])
    expected = {
        "count": 5,
        "zeros": 1,
        "nonfinite": 2,
        "mean": -1 / 3,
        "var": 74 / 9,
        "norm": 5,
        "min": -4,
        "abs_mean": 7 / 3,
    }
    assert {name: figures[name][0] for name in expected} == pytest.approx(expected)


def test_one_unknown_piece_makes_the_whole_unknown():
    figures = summary.statistics(merged([summary.of_values(np.ones(3)), summary.UNKNOWN])[None])
    assert all(np.isnan(values[0]) for values in figures.values())
