"""The `collectives` table."""

from trainvitals.protocol import summary
from trainvitals.protocol.catalogue import TABLES
from trainvitals.protocol.selection import Selection
from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.index import TensorKey
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.signals.rows import number, whole_number


def figures(vectors: list[Floats], key: TensorKey, selection: Selection) -> Row:
    operation, _, call_site = key.name.partition(" ")
    row = {
        "call_site": call_site,
        "operation": operation,
        "call": key.cycle,
        "bytes": whole_number(vectors[0][0]),
    }
    for name, values in summary.statistics(vectors[0][1:].reshape(2, summary.WIDTH)).items():
        for side, value in zip(("before", "after"), values.tolist(), strict=True):
            if column := TABLES["collectives"].get(f"{side}_{name}"):
                row[f"{side}_{name}"] = (whole_number if column.kind == "int" else number)(value)
    return row
