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


class Said(NamedTuple):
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
    return {
        tensor: _joined(by_shard, is_whole(index.keys[tensor].signal))
        for tensor, by_shard in sorted(collect(index, by_rank, digests).items())
        if index.keys[tensor].signal not in left_out
    }


def collect(
    index: TensorIndex,
    by_rank: Mapping[int, Sequence[RankFrame]],
    digests: Mapping[str, Callable[[Floats], Floats]],
) -> dict[int, dict[int, dict[int, Said]]]:
    """By tensor, shard and rank."""
    said: dict[int, dict[int, dict[int, Said]]] = defaultdict(lambda: defaultdict(dict))
    for rank, items in by_rank.items():
        for item in (item for item in items if item.frame.vectors):
            for (tensor, shard, shards, maybe_split, _), values in _vectors_of(item, index, digests):
                own = said[tensor][shard].setdefault(rank, Said(shards, bool(maybe_split), [])).vectors
                # Of a parameter that two optimizers share, only the last reading stands.
                own[0 if shards else len(own) :] = [values]
    return said


def distinct(by_rank: dict[int, Said]) -> tuple[list[Floats], bool]:
    """One shard's vectors with copies left out, and whether its ranks agree or hold a piece each."""
    first, *others = by_rank.values()
    are_copies = all(_same(first.vectors, other.vectors) for other in others)
    is_split = first.maybe_split and not are_copies
    return [
        it for said in (first, *(others if is_split else ())) for it in said.vectors
    ], are_copies or is_split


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


def _joined(by_shard: dict[int, dict[int, Said]], is_whole: bool) -> Heard:
    shards = [distinct(by_rank) for _, by_rank in sorted(by_shard.items())]
    needed = max(said.shards for by_rank in by_shard.values() for said in by_rank.values())
    is_covered = len(by_shard) >= needed if needed else is_whole
    return Heard(
        [it for vectors, _ in shards for it in vectors], is_covered and all(agree for _, agree in shards)
    )


def _same(first: list[Floats], second: list[Floats]) -> bool:
    return len(first) == len(second) and all(
        len(one) == len(other)
        and (one.tobytes() == other.tobytes() or np.allclose(one, other, 1e-6, 0, True))
        for one, other in zip(first, second, strict=True)
    )
