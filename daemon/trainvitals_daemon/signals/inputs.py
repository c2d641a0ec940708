"""The `inputs` table: one hash of a step's samples, however they were spread over ranks and micro-batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from trainvitals.protocol import digests
from trainvitals.protocol.digests import Words
from trainvitals.protocol.proofs import Fed
from trainvitals_daemon.merge.scalars import RankStep, Row


def input_rows(ranks: Sequence[RankStep]) -> Iterator[Row]:
    said = [(rank, [fed for testimony in rank.testimonies for fed in testimony.fed]) for rank in ranks]
    if not any(fed for _, fed in said):
        return
    heard = sum(rank.took("evidence") for rank in ranks)
    try:
        terms = _samples(said) if heard == ranks[0].items[0].identity.world_size else None
    except ValueError:
        terms = None
    identity = None if terms is None else f"0x{int(digests.mixed(terms).sum()):016x}"
    is_half = any(fed.half_precision for _, all_fed in said for fed in all_fed)
    yield {"identity": identity, "samples": None if terms is None else len(terms), "half_precision": is_half}


def _samples(said: list[tuple[RankStep, list[Fed]]]) -> Words:
    """Raises ValueError where copies differ or pieces do not fit."""
    feeders: dict[object, set[int]] = defaultdict(set)
    for rank, all_fed in said:
        feeders[rank.place.stages].update(fed.feeder for fed in all_fed)
    # The nth group of one pipeline stage has the samples of the nth of every other.
    ordinals = {(stages, it): at for stages, found in feeders.items() for at, it in enumerate(sorted(found))}
    batches: dict[tuple[int, int], dict[str, dict[int, Fed]]] = defaultdict(lambda: defaultdict(dict))
    for rank, all_fed in said:
        for fed in all_fed:
            pieces = batches[ordinals[rank.place.stages, fed.feeder], fed.micro_batch][fed.field]
            if pieces.setdefault(fed.piece, fed).rows != fed.rows:
                raise ValueError("ranks that should have the same samples do not")
    joined = ({name: _joined(pieces) for name, pieces in fields.items()} for fields in batches.values())
    return np.concatenate([fields[""] if "" in fields else digests.sample_terms(fields) for fields in joined])


def _joined(pieces: dict[int, Fed]) -> Words:
    if len(pieces) != next(iter(pieces.values())).pieces:
        raise ValueError("a piece is missing")
    parts, start = [], 0
    for _, fed in sorted(pieces.items()):
        parts.append(np.frombuffer(fed.rows, "<u8") * np.uint64(digests.power(start)))
        start += fed.width
    return np.sum(parts, axis=0, dtype=np.uint64)  # type: ignore[no-any-return]
