"""Brings together what the ranks said of each entry in vectors, with replicas counted once."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trainvitals.protocol.summary import Floats
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.partial import RankFrame


class Heard(NamedTuple):
    # Those of a parameter are in the order of its shards.
    vectors: list[Floats]
    # Whether they cover the whole job.
    known: bool


class _Said(NamedTuple):
    shards: int
    maybe_split: bool
    vectors: list[Floats]


def gather_vectors(
    index: TensorIndex,
    by_rank: Mapping[int, Sequence[RankFrame]],
    is_whole: Callable[[str], bool],
    digests: Mapping[str, Callable[[Floats], Floats]],
    left_out: Collection[str],
) -> dict[int, Heard]:
    """By tensor. A signal in `digests` has each vector replaced by what that makes of it."""
    # By tensor, shard and rank.
    said: dict[int, dict[int, dict[int, _Said]]] = defaultdict(lambda: defaultdict(dict))
    for rank, items in by_rank.items():
        for item in items:
            for (tensor, shard, shards, maybe_split), values in _vectors_of(item, index, digests):
                own = said[tensor][shard].setdefault(rank, _Said(shards, bool(maybe_split), [])).vectors
                # Of a parameter that two optimizers share, only the last reading stands.
                own[0 if shards else len(own) :] = [values]
    return {
        tensor: _joined(by_shard, is_whole(index.keys[tensor].signal))
        for tensor, by_shard in sorted(said.items())
        if index.keys[tensor].signal not in left_out
    }


def _vectors_of(
    item: RankFrame, index: TensorIndex, digests: Mapping[str, Callable[[Floats], Floats]]
) -> Iterator[tuple[list[int], Floats]]:
    identities = item.manifest[[vector.entry for vector in item.frame.vectors]].tolist()
    # A step is merged again whenever something comes late.
    if not item.digested:
        for (tensor, *_), vector in zip(identities, item.frame.vectors, strict=True):
            digest = digests.get(index.keys[tensor].signal)
            item.digested.append(digest(vector.floats()) if digest else vector.floats())
    return zip(identities, item.digested, strict=True)


def _joined(by_shard: dict[int, dict[int, _Said]], is_whole: bool) -> Heard:
    vectors, agree = [], True
    for _, by_rank in sorted(by_shard.items()):
        first, *others = by_rank.values()
        are_copies = all(_same(first.vectors, other.vectors) for other in others)
        is_split = first.maybe_split and not are_copies
        vectors += [values for said in (first, *(others if is_split else ())) for values in said.vectors]
        agree &= are_copies or is_split
    return Heard(vectors, agree and (len(by_shard) >= first.shards if first.shards else is_whole))


def _same(first: list[Floats], second: list[Floats]) -> bool:
    return len(first) == len(second) and all(
        len(one) == len(other)
        and (one.tobytes() == other.tobytes() or np.allclose(one, other, 1e-6, 0, True))
        for one, other in zip(first, second, strict=True)
    )
