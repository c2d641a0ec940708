"""The `groups` table: parameters pooled by block, by part, and by the user's globs."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainvitals.protocol import summary
from trainvitals.protocol.selection import matches
from trainvitals.protocol.summary import Floats, Indices
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.scalars import Row
from trainvitals_daemon.merge.tensors import Tensors
from trainvitals_daemon.signals.rows import finished, number, whole_number
from trainvitals_daemon.text import printable


class _Group(NamedTuple):
    name: str
    stack: str | None = None
    part: str | None = None


_known: weakref.WeakKeyDictionary[TensorIndex, tuple[object, list[_Group], dict[str, Indices]]]
_known = weakref.WeakKeyDictionary()


@np.errstate(all="ignore")
def group_rows(tensors: Tensors, globs: tuple[str, ...], covers_model: bool) -> list[Row]:
    """Unless the ranks heard are known to cover the model, they may not have named all of a group."""
    index = tensors.index
    version = (len(index.pool_of), index.version, globs)
    if index not in _known or _known[index][0] != version:
        _known[index] = (version, *_memberships(index, globs))
    _, groups, members = _known[index]
    rows_of = np.full(len(tensors.index.keys), -1)
    rows_of[tensors.ids] = np.arange(len(tensors.ids))

    def heard(signal: str) -> tuple[Indices, Indices]:
        group, tensor = members[signal].T
        return group[rows_of[tensor] >= 0], rows_of[tensor][rows_of[tensor] >= 0]

    group, rows = heard("grad")
    present, pooled = summary.merge_by_key(group, tensors.records[rows])
    figures = summary.statistics(pooled)
    is_known = np.bincount(group, ~tensors.known[rows], len(groups))[present] == 0
    # A ratio is over the parameters that have both, which leaves out frozen ones.
    group, rows = heard("update")
    squares = tensors.statistics(rows)
    changes = squares["norm"] ** 2 + np.where(tensors.known[rows], 0, np.nan)
    weights = squares["weight_norm"] ** 2
    ratios = np.sqrt(np.bincount(group, changes, len(groups)) / np.bincount(group, weights, len(groups)))
    return [
        finished(
            "groups", groups[at]._asdict(), _figures(figures, row, ratios[at]), covers_model and is_known[row]
        )
        for row, at in enumerate(present)
    ]


def _figures(figures: dict[str, Floats], row: int, update_ratio: float) -> Row:
    is_finite = not figures["nonfinite"][row] > 0
    sizes = {
        f"grad_{name}": number(figures[name][row]) if is_finite else np.nan
        for name in ("norm", "rms", "abs_mean")
    }
    return {"elements": whole_number(figures["count"][row]), **sizes, "update_ratio": number(update_ratio)}


def _memberships(index: TensorIndex, globs: tuple[str, ...]) -> tuple[list[_Group], dict[str, Indices]]:
    """The groups, and by signal a row for each pair of a group and a tensor in it."""
    numbers: dict[_Group, int] = {}
    pairs = defaultdict(list)
    for tensor, key in enumerate(index.keys[: len(index.pool_of)]):
        if key.signal in ("grad", "update"):
            for group in _groups_of(index, tensor, globs):
                pairs[key.signal].append((numbers.setdefault(group, len(numbers)), tensor))
    return list(numbers), {
        name: np.array(pairs[name], np.int64).reshape(-1, 2) for name in ("grad", "update")
    }


def _groups_of(index: TensorIndex, tensor: int, globs: tuple[str, ...]) -> Iterator[_Group]:
    key = index.keys[tensor]
    if key.position.stack:
        block = _Group(index.shown(key.stage, key.layer), key.position.stack)
        yield block
        if key.position.part:
            yield block._replace(part=key.position.part)
    yield from (_Group(printable(glob)) for glob in dict.fromkeys(globs) if matches(key.name, [glob]))
