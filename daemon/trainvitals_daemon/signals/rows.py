"""What the rows of all the signals' tables have in common."""

import math
from typing import Any

from trainvitals.protocol.catalogue import TABLES
from trainvitals_daemon.merge.scalars import Row

# The archive's integers have 64 bits.
LARGEST_COUNT = 2.0**63


def finished(table: str, labels: Row, figures: Row, known: bool) -> Row:
    """Figures that lack a rank or a shard go under `partial`."""
    columns = TABLES[table]
    row = dict.fromkeys(columns) | {name: value for name, value in labels.items() if name in columns}
    return row | (figures if known else {"partial": figures})


def best_known(row: Row, column: str) -> Any:
    """The whole job's figure, else that of the ranks heard."""
    return (row["partial"] or row)[column]


def number(value: float) -> float | None:
    """For a figure that has no meaning where it is not finite."""
    return float(value) if math.isfinite(value) else None


def whole_number(value: float) -> int | None:
    return round(value) if abs(value) < LARGEST_COUNT else None
