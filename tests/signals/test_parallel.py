"""Every signal at once gives one process's figures when the model is split, or recomputed."""

import pytest

from tests.support.expect import assert_unharmed
from tests.support.inside import assert_rows, keyed

pytestmark = pytest.mark.wide
ALL = {"SIGNALS": "all"}
TABLES = {
    "stacks": (("stack", "part"), ("layers", "token_norm", "var", "norm_ratio")),
    "groups": (("name", "part"), ("elements", "grad_norm", "update_ratio")),
    "attention": (("name",), ("max_logit", "entropy", "sampled_fraction")),
    "scalars": (("name",), ("values",)),
    "direction": (("name",), ("agreeing", "opposing")),
}


@pytest.fixture(scope="module")
def whole(lab):
    return lab.probed("gpt.train", settings=ALL, clip="norm_by_hand").run


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {"layout": "tensor_parallel"}),
        (2, {"layout": "tensor_parallel", "layout_options": {"sequence": True}}),
        (1, {"checkpointing": "selective"}),
    ],
    ids=["tensor", "sequence", "selective checkpointing"],
)
def test_tables_are_those_of_the_plain_model(lab, whole, ranks, options):
    job = lab.probed("gpt.train", ranks, ALL, clip="norm_by_hand", **options)

    for table, (labels, columns) in TABLES.items():
        rows = keyed(whole, table, *labels)
        expected = {key: {column: row[column] for column in columns} for key, row in rows.items()}
        if table == "direction" and "layout_options" in options:
            # Sequence parallelism leaves the norms' gradients unreduced.
            expected = {key: row for key, row in expected.items() if "norm" not in key[1]}
        assert_rows(keyed(job.run, table, *labels), expected, 1e-2)
    assert_unharmed(job, lab.bare("gpt.train", ranks, clip="norm_by_hand", **options))
