"""The `evidence` table: each rank's pieces put together, without any collective."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from trainvitals.protocol import digests
from trainvitals.protocol.catalogue import TABLES
from trainvitals.protocol.proofs import MAX_KEPT_VALUES, Proof, Watch
from trainvitals.protocol.selection import Selection, matches, watch_of
from trainvitals_daemon.merge.index import TensorIndex
from trainvitals_daemon.merge.scalars import RankStep, Row
from trainvitals_daemon.signals.rows import number
from trainvitals_daemon.text import printable

_UNWATCHED = Watch("*", required=False)


def evidence_rows(
    ranks: Sequence[RankStep], index: TensorIndex, selection: Selection, was_rescaled: bool
) -> Iterator[Row]:
    """Gradients that were read only after the script had rescaled them are no evidence of before."""
    heard = {rank.number for rank in ranks if rank.took("evidence")}
    if not heard:
        return
    missing = [rank for rank in range(ranks[0].items[0].identity.world_size) if rank not in heard]
    # By pipeline stage, name and stage; then by shard and rank.
    pieces: dict[tuple[int, str, str], dict[int, dict[int, Proof]]] = defaultdict(lambda: defaultdict(dict))
    for rank in ranks:
        for proof in (proof for testimony in rank.testimonies for proof in testimony.proofs):
            pieces[proof.pipeline_stage, proof.name, proof.stage][proof.shard].setdefault(rank.number, proof)
    blank = dict.fromkeys(TABLES["evidence"]) | {"missing_ranks": missing}
    for (pipeline_stage, name, stage), by_shard in pieces.items():
        if not (was_rescaled and stage == "grad_before_clip"):
            labels = {"name": index.shown(pipeline_stage, printable(name)), "stage": printable(stage)}
            yield blank | labels | _figures(by_shard, watch_of(selection, name) or _UNWATCHED)
    for watch in () if missing else selection.watch:
        if watch.required and not any(matches(name, [watch.glob]) for _, name, _ in pieces):
            yield blank | {"name": printable(watch.glob), "error": "this required glob matches no parameter"}


def _figures(by_shard: dict[int, dict[int, Proof]], watch: Watch) -> Row:
    shards = [list(by_rank.values()) for _, by_rank in sorted(by_shard.items())]
    first = shards[0][0]
    differing = sorted(rank for by_rank in by_shard.values() for rank in _odd_ones(by_rank))
    has_copies = watch.replicas and any(len(copies) > 1 for copies in shards)
    row = {
        "shape": first.shape,
        "dtype": printable(first.dtype),
        "layout": printable(first.layout),
        "shards": first.shards,
        "compare": watch.compare,
        "replicas_equal": not differing if has_copies else None,
        "differing_ranks": differing if has_copies else None,
    }
    proofs = [max(copies, key=lambda it: len(it.values)) for copies in shards]
    if differing or sum(it.count for it in proofs) != math.prod(first.shape):
        return row
    return row | {
        "finite": not any(it.nonfinite for it in proofs),
        "sum": sum(it.total for it in proofs),
        "l2": math.sqrt(abs(sum(it.squares for it in proofs))),
        "min": number(min(it.low for it in proofs)),
        "max": number(max(it.high for it in proofs)),
        "sha256": hashlib.sha256(b"".join(it.sha256 for it in proofs)).hexdigest(),
        "digest": _digest(proofs),
        "values": _values(proofs),
    }


def _odd_ones(by_rank: dict[int, Proof]) -> list[int]:
    counts = Counter(proof.sha256 for proof in by_rank.values()).most_common(2)
    if len(counts) == 1:
        return []
    return [
        rank
        for rank, proof in by_rank.items()
        if proof.sha256 != counts[0][0] or counts[0][1] == counts[1][1]
    ]


def _digest(proofs: list[Proof]) -> str | None:
    total = start = 0
    for proof in proofs:
        if proof.places == "unknown":
            return None
        total += int.from_bytes(proof.digest, "little") * digests.power(start * (proof.places == "in order"))
        start += proof.count
    return f"0x{total % digests.MODULUS:016x}"


def _values(proofs: list[Proof]) -> list[float] | None:
    count = sum(it.count for it in proofs)
    if count > MAX_KEPT_VALUES or any(len(it.values) != 8 * it.count or len(it.indices) % 2 for it in proofs):
        return None
    values = np.frombuffer(b"".join(it.values for it in proofs), "<f8")
    indices = np.frombuffer(b"".join(it.indices for it in proofs), "<u2")
    if len(indices) == count:
        return values[np.argsort(indices)].tolist()  # type: ignore[no-any-return]
    return None if len(indices) else values.tolist()
